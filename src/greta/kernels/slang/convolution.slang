// DeltaNet's short causal convolution. A thread takes one channel of a chunk (in prefill) or of a
// sequence (in decode).
#include "gates.slang"
#include "sequences.slang"

static const uint KEPT = WIDTH - 1;

struct Channel {
    uint index;
    float taps[WIDTH];
    float latest[KEPT];

    __init(uint channel) {
        index = channel;
        FOR(i, WIDTH) taps[i] = a.weight[channel * WIDTH + i];
        FOR(i, KEPT) latest[i] = 0;
    }

    float* kept(uint slot, uint i) { return a.state + (wide(slot * KEPT + i, a.channels) + index); }
    float initial(Sequence sequence, uint i) { return isSlot(sequence.source()) ? *kept(sequence.source(), i) : 0; }
    float input(uint place) { return floats(a.x.address).read(wide(place, a.x.stride) + index); }
    void write(uint place, float value) { a.out[wide(place, a.channels) + index] = value; }

    [mutating] float advance(float x) {
        float sum = 0;
        FOR(i, KEPT) sum = fma(taps[i], latest[i], sum);
        sum = fma(taps[KEPT], x, sum);
        FOR(i, KEPT - 1) latest[i] = latest[i + 1];
        latest[KEPT - 1] = x;
        return sum * sigmoid(sum);
    }

    void keep(uint slot) {
        if (isSlot(slot)) FOR(i, KEPT) *kept(slot, i) = latest[i];
    }
};

#ifdef CHUNK
// The input of the sequence's token `nth`, or zero past its end.
float inputOf(Channel channel, Sequence sequence, uint nth) {
    let place = a.order[sequence.firstRow * chunksOfRow() * CHUNK + nth];
    return place < 0 ? 0 : channel.input(place);
}

void seek(inout Channel channel, Sequence sequence, uint nth) {
    FOR(i, KEPT) {
        let at = nth + i;
        channel.latest[i] = at < KEPT ? channel.initial(sequence, at) : inputOf(channel, sequence, at - KEPT);
    }
}

void convolve(inout Channel channel, uint chunk) {
    FOR(i, CHUNK) {
        let place = paddingOf(chunk, i);
        if (place >= 0) channel.write(place, 0);
    }
    let row = chunk / chunksOfRow();
    let owner = a.owners[2 * row];
    if (owner < 0) return;
    let sequence = Sequence(owner);
    let first = (chunk - sequence.firstRow * chunksOfRow()) * CHUNK;

    int places[CHUNK];
    float inputs[CHUNK];
    FOR(i, CHUNK) places[i] = a.order[chunk * CHUNK + i];
    FOR(i, CHUNK) inputs[i] = places[i] < 0 ? 0 : channel.input(places[i]);
    seek(channel, sequence, first);
    FOR(i, CHUNK) {
        let result = channel.advance(inputs[i]);
        if (places[i] >= 0) channel.write(places[i], result);
    }
    // The state is shorter than a chunk, so only the first chunk reads it and can safely update it.
    if (first == 0) {
        seek(channel, sequence, a.owners[2 * row + 1]);
        channel.keep(slotAfter(sequence.endRow - 1));
    }
}
#else
void convolve(inout Channel channel, uint index) {
    if (a.positions[index] < 0) channel.write(index, 0);
    let sequence = Sequence(index);
    if (sequence.isEmpty()) return;
    FOR(i, KEPT) channel.latest[i] = channel.initial(sequence, i);
    for (uint place = sequence.firstRow; place < sequence.endRow; place++) {
        if (a.positions[place] >= 0) channel.write(place, channel.advance(channel.input(place)));
        channel.keep(slotAfter(place));
    }
}
#endif

[shader("compute")][numthreads(THREADS, 1, 1)]
void main(uint3 id : SV_GroupID, uint t : SV_GroupIndex) {
    let workgroup = id.x + a.firstWorkgroup;
    let across = tiles(a.channels, THREADS);
    let index = workgroup % across * THREADS + t;
    if (index >= a.channels) return;
    var channel = Channel(index);
    convolve(channel, workgroup / across);
}
