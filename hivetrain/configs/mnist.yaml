# A feed-forward net on MNIST, which needs the data extra. For IDX files, pass their folder as --data.
version: 1
run_id: mnist
task: image_classification

model:
  hidden_sizes: [256, 128]

data: ylecun/mnist
batch_size_per_step: 64
target_batch_size: 512
max_steps: 600
# The whole test set.
eval_samples: 10000

learning_rate: 2e-3
warmup_steps: 20
