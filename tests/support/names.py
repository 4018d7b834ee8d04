"""Names that have a character which `str.isprintable` refuses."""

NAMES = {
    "ideographic space": "山田\u3000太郎",
    "non-joiner": "علی\u200cرضا",  # noqa: RUF001
    "joined emoji": "👩\u200d💻 lab",
    "no-break space": "Salle\u00a0B",
    "direction mark": "נחל (2)\u200f",
    "flag": "🏴\U000e0067\U000e0062\U000e0073\U000e0063\U000e0074\U000e007f",
    "recent emoji": "\U0001fae9",
}
