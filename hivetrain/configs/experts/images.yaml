# A feed-forward net on MNIST, which needs the data extra. For IDX files, pass their folder as --data.
version: 1
run_id: image-experts
width: 128
task: image_classification
model:
  hidden_sizes: [256, 128]
data: ylecun/mnist
batch_size_per_step: 64
max_steps: 2000
# The whole test set.
eval_samples: 10000
learning_rate: 2e-3
warmup_steps: 20
