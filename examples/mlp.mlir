// A network with one hidden layer: tanh(x @ w1) @ w2.
module @mlp {
  func.func @main(%w1: tensor<64x256xf32> loc("w1"), %w2: tensor<256x10xf32> loc("w2"), %x: tensor<128x64xf32> loc("x"))
      -> (tensor<128x10xf32> {jax.result_info = "scores"}) {
    %sums = stablehlo.dot_general %x, %w1, contracting_dims = [1] x [0]
        : (tensor<128x64xf32>, tensor<64x256xf32>) -> tensor<128x256xf32>
    %hidden = stablehlo.tanh %sums : tensor<128x256xf32>
    %scores = stablehlo.dot_general %hidden, %w2, contracting_dims = [1] x [0]
        : (tensor<128x256xf32>, tensor<256x10xf32>) -> tensor<128x10xf32>
    return %scores : tensor<128x10xf32>
  }
}
