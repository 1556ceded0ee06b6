// Norms, or SOFTMAX. A workgroup takes a row.
#include "reduce.slang"

struct Arguments {
    Rows x, out;
    Address weight, bias;
    uint dim;
    uint centre;  // LayerNorm subtracts the mean.
    float eps;
    FIRST_GROUP;
};
[[vk::push_constant]] ConstantBuffer<Arguments> a;

#define EACH(d) for (uint d = t; d < a.dim; d += THREADS)

void norm(Elements x, Elements out, uint t) {
    float mean = 0, squares = 0;
    if (a.centre != 0) {
        EACH(d) mean += x.read(d);
        mean = groupSum(mean, t) / a.dim;
    }
    EACH(d) {
        let value = x.read(d) - mean;
        squares = fma(value, value, squares);
    }
    let shrink = rsqrt(groupSum(squares, t) / a.dim + a.eps);
    EACH(d) {
        var y = (x.read(d) - mean) * shrink;
        if (a.weight != 0) y *= floats(a.weight).read(d);
        if (a.bias != 0) y += floats(a.bias).read(d);
        out.write(d, y);
    }
}

void softmax(Elements x, Elements out, uint t) {
    float peak = -INFINITY, total = 0;
    EACH(d) peak = max(peak, x.read(d));
    peak = groupMax(peak, t);
    EACH(d) total += exp(x.read(d) - peak);
    total = groupSum(total, t);
    EACH(d) out.write(d, exp(x.read(d) - peak) / total);
}

[shader("compute")][numthreads(THREADS, 1, 1)]
void main(uint3 id : SV_GroupID, uint t : SV_GroupIndex) {
    let row = id.x + a.firstGroup;
    if (SOFTMAX) softmax(a.x.row(row), a.out.row(row), t);
    else norm(a.x.row(row), a.out.row(row), t);
}
