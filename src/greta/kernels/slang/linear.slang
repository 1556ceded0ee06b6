// What the linear kernels share:
// out = activation(alpha * scale * x @ weight.T + bias) * (x @ up.T) + residual
//
// With `up`, the product's columns alternate between `weight` and `up`. With EXPERTS, a row of out
// is a pair: one choice of one token. The product's rows are then places, which group.slang fills
// with pairs so that a tile has one expert.
#pragma once
#include "activations.slang"
#include "tiles.slang"

struct Arguments {
#ifdef EXPERTS
    Rows x, out;  // Pair p reads row p / fan of x.
    Address choices, weight, up;
    uint64_t expertBytes;
    uint rows, columns, depth;
    Activation activation;
    uint fan, experts;
    Address norm;  // once x has been staged, each row's factor
    Address order;  // the pair in each place
    uint places;
#else
    Rows x, out, residual;
    Address weight, up;
    Address norm;  // or, once x has been staged, each row's factor
    Address scale, bias;
    uint rows, columns, depth;
    Activation activation;
    float alpha;
#endif
    float eps;
    float fit, upFit;  // see tile_matrix.slang
    FIRST_GROUP;
};
[[vk::push_constant]] ConstantBuffer<Arguments> a;

#ifdef EXPERTS
uint places() { return a.places; }
uint rowIn(uint place) { return ((uint*)a.order)[place]; }
uint inputOf(uint row) { return min(row, a.rows - 1) / a.fan; }
uint64_t expertOf(uint row) { return ((uint*)a.choices)[row] * a.expertBytes; }
#else
uint places() { return a.rows; }
uint rowIn(uint place) { return place; }  // past the last row if the place is empty
uint inputOf(uint row) { return min(row, a.rows - 1); }
uint64_t expertOf(uint row) { return 0; }  // how far into the weight it starts
#endif

bool gated() { return a.up != 0; }

Packed<FORMAT> weightsOf(uint row) {
    let skip = expertOf(row);
    return { a.weight + skip, gated() ? a.up + skip : 0, a.columns, tiles(a.depth, GROUP) };
}

void finish(uint row, uint column, float sum, float up) {
    if (row >= a.rows || column >= a.columns) return;
#ifdef EXPERTS
    let y = activate(a.activation, sum) * up;
#else
    var y = sum * a.alpha;
    if (a.scale != 0) y *= floats(a.scale).read(column);
    if (a.bias != 0) y += floats(a.bias).read(column);
    y = activate(a.activation, y) * up;
    if (a.residual.address != 0) y += a.residual.row(row).read(column);
#endif
    a.out.row(row).write(column, y);
}

struct Epilogue : ISink {
    void put(uint place, uint column, float2 sums) {
        let row = rowIn(place);
        finish(row, gated() ? column / 2 : column, sums.x, gated() ? sums.y : 1);
        if (!gated()) finish(row, column + 1, sums.y, 1);
    }
};
