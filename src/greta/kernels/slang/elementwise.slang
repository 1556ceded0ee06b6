// Copies, casts, sums and products over four axes with any strides. A thread takes an element.
#include "activations.slang"
#include "tensors.slang"

enum Operation : uint { copy, add, mul };

struct Arguments {
    Address out, x, y;
    int64_t constant;  // stands in for a null y: an integer, or a float's bits
    uint4 shape, outStrides, xStrides, yStrides;
    DType outType, xType, yType;
    uint count;
    Operation operation;
    Activation activation;
    FIRST_GROUP;
};
[[vk::push_constant]] ConstantBuffer<Arguments> a;

uint64_t offset(uint4 index, uint4 strides) {
    uint64_t sum = 0;
    FOR(axis, 4) sum += wide(index[axis], strides[axis]);
    return sum;
}

float asFloat(Elements x, uint64_t at) {
    if (isFloat(x.type)) return x.read(at);
    return x.type == DType.u64 ? float(uint64_t(x.integer(at))) : float(x.integer(at));
}

int64_t asInteger(Elements x, uint64_t at) {
    if (!isFloat(x.type)) return x.integer(at);
    let value = x.read(at);
    return abs(value) < 9223372036854775808.0 ? int64_t(value) : 0;
}

T apply<T : IArithmetic>(T x, T y) {
    return a.operation == Operation.copy ? x : a.operation == Operation.add ? x + y : x * y;
}

[shader("compute")][numthreads(THREADS, 1, 1)]
void main(uint3 id : SV_GroupID, uint t : SV_GroupIndex) {
    var rest = (id.x + a.firstGroup) * THREADS + t;
    if (rest >= a.count) return;
    uint4 index;
    FOR(i, 4) {
        index[3 - i] = rest % a.shape[3 - i];
        rest /= a.shape[3 - i];
    }
    let out = Elements(a.out, a.outType);
    let x = Elements(a.x, a.xType);
    let y = Elements(a.y, a.yType);
    let to = offset(index, a.outStrides);
    let i = offset(index, a.xStrides);
    let j = offset(index, a.yStrides);
    if (isFloat(a.outType)) {
        let other = a.y != 0 ? asFloat(y, j) : asfloat(uint(a.constant));
        out.write(to, activate(a.activation, apply(asFloat(x, i), other)));
    } else {
        out.setInteger(to, apply(a.x != 0 ? asInteger(x, i) : 0, a.y != 0 ? asInteger(y, j) : a.constant));
    }
}
