// The OPERANDS of an expression, which have four axes with any strides. Only the last AXES axes may
// be longer than 1.
//
// With TYPES, each operand is either constant along the last axis or, if its bit of ALONG is set,
// contiguous and aligned along it. Eight neighbours are then loaded and stored as a vector.
#pragma once
#include "primitives.slang"

struct Element : IOperands {
    uint4 index;

    // The last axis runs fastest, and counts as `width` long.
    __init(uint flat, uint width) {
        index = 0;
        var rest = flat;
        FOR(i, AXES - 1) {
            let size = i == 0 ? width : a.shape[3 - i];
            index[3 - i] = rest % size;
            rest /= size;
        }
        index[4 - AXES] = rest;
    }

    uint64_t offset(Operand x) {
        uint64_t sum = 0;
        FOR(i, AXES) sum += wide(index[3 - i], x.strides[3 - i]);
        return sum;
    }

    float readFloat(uint operand) { return readAs(a.operands[operand].type, a.operands[operand]); }

    float readAs(DType type, Operand x) {
        if (x.isNumber != 0) return asfloat(uint(x.address));
        if (isFloat(type)) return Elements(x.address, type).read(offset(x));
        let whole = Elements(x.address, type).integer(offset(x));
        return type == DType.u64 ? float(uint64_t(whole)) : float(whole);
    }

    int64_t readInt(uint operand) {
        let x = a.operands[operand];
        if (x.isNumber != 0) return int64_t(x.address);
        let elements = Elements(x.address, x.type);
        return isFloat(x.type) ? opToInt(elements.read(offset(x))) : elements.integer(offset(x));
    }

    void write(float value) { Elements(a.out.address, a.out.type).write(offset(a.out), value); }
    void write(int64_t value) { Elements(a.out.address, a.out.type).setInteger(offset(a.out), value); }
};

#ifdef TYPES
static const uint CODES[] = { TYPES };  // of each operand, and then of `out`

struct Neighbours : IOperands {
    Element first;
    Eight values[OPERANDS];
    uint lane;  // which of the eight the expression reads

    __init(Element element) {
        first = element;
        lane = 0;
        FOR(i, OPERANDS) {
            let x = a.operands[i];
            let type = DType(CODES[i]);
            if ((ALONG >> i & 1) == 0) {
                let value = first.readAs(type, x);
                FOR(j, 8) values[i][j] = value;
            } else if (isFloat(type)) {
                values[i] = Elements(x.address, type).from(first.offset(x)).read8(0, 8, true);
            } else {  // a mask
                let bytes = loadAligned<8>((uint2*)(x.address + first.offset(x)));
                FOR(j, 8) values[i][j] = float(bytes[j / 4] >> j % 4 * 8 & 255);
            }
        }
    }

    float readFloat(uint operand) { return values[operand][lane]; }
    int64_t readInt(uint operand) { return 0; }  // Unused: TYPES implies float inputs.

    void write(Eight results) {
        Elements(a.out.address, DType(CODES[OPERANDS])).from(first.offset(a.out)).write8(0, 8, results, true);
    }
};
#endif
