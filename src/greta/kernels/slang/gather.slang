// Gather: copies elements of operand 0, bit for bit, from the offsets in operand 1. A negative
// offset gives `missing`. A thread takes an element.
#include "operands.slang"

[shader("compute")][numthreads(THREADS, 1, 1)]
void main(uint3 id : SV_GroupID, uint t : SV_GroupIndex) {
    let flat = (id.x + a.firstWorkgroup) * THREADS + t;
    if (flat >= a.shape.x * a.shape.y * a.shape.z * a.shape.w) return;
    let element = Element(flat, a.shape.w);
    let source = a.operands[0];
    let skip = element.readInt(1);
    var bits = int64_t(a.missing);
    if (skip >= 0) bits = Elements(source.address, source.type).integer(element.offset(source) + uint64_t(skip));
    element.write(bits);
}
