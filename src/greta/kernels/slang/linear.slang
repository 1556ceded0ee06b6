// What the three linear kernels share:
// out = activation(alpha * scale * x @ weight.T + bias) * (x @ up.T) + residual
//
// With GATED, the product's columns alternate between `weight` and `up`.
#pragma once
#include "activations.slang"
#include "tiles.slang"

struct Arguments {
    Rows x, out, residual;
    Address weight, up;
    Address norm;  // or, once x has been staged, each row's factor
    Address scale, bias;
    uint rows, columns, depth;
    Activation activation;
    float alpha, eps;
    float fit, upFit;  // see tile_matrix.slang
    FIRST_GROUP;
};
[[vk::push_constant]] ConstantBuffer<Arguments> a;

Packed<FORMAT> weights() { return { a.weight, GATED ? a.up : 0, a.columns, tiles(a.depth, GROUP) }; }

void finish(uint row, uint column, float sum, float up) {
    if (row >= a.rows || column >= a.columns) return;
    var y = sum * a.alpha;
    if (a.scale != 0) y *= floats(a.scale).read(column);
    if (a.bias != 0) y += floats(a.bias).read(column);
    y = activate(a.activation, y) * up;
    if (a.residual.address != 0) y += a.residual.row(row).read(column);
    a.out.row(row).write(column, y);
}

struct Epilogue : ISink {
    void put(uint row, uint column, float2 sums) {
        if (GATED) finish(row, column / 2, sums.x, sums.y);
        else FOR(i, 2) finish(row, column + i, sums[i], 1);
    }
};
