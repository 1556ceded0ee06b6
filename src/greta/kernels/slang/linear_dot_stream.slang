// Linear for decoding, through packed dot products. A thread takes a group of each row in a step.
//
// x comes from stage_digits.slang, unless INLINE is nonzero. Then there is one row, of INLINE
// groups, and each workgroup quantises it in the same way itself, which saves a launch.
#define CENTRED false
#include "levels.slang"
#include "stream.slang"

#if INLINE
static const uint SPAN = INLINE;
#include "rounding.slang"

void prepareInput(uint row, uint t) {
    roundGroups(inputOf(row), 0, t);
    for (uint group = t; group < SPAN; group += THREADS) rounded[LAST][group] = finishedGroup(group).vectors[LAST];
    GroupMemoryBarrierWithGroupSync();
}

Digits input(uint row, uint groups, uint group) { return roundedGroup(group); }
#else
void prepareInput(uint row, uint t) {}
Digits input(uint row, uint groups, uint group) { return Digits.load(a.x.address, inputOf(row), groups, group); }
#endif

[shader("compute")][numthreads(THREADS, 1, 1)]
void main(uint3 id : SV_GroupID, uint t : SV_GroupIndex) {
    let task = Task(id.x + a.firstWorkgroup, t);
    let packed = weightsOf(task.firstRow);
    let groups = packed.groups;
    Address rows[EACH];
    FOR(c, EACH) rows[c] = packed.row(task.firstColumn + task.team * EACH + c);

    Stored ahead[HELD][EACH];
    FOR(u, AHEAD) FOR(c, EACH) ahead[u][c] = Stored(rows[c], groups, min(task.lane + u * CHAINS, groups - 1));
    prepareLevels(t);
    prepareInput(task.firstRow, t);

    float sums[ROWS][EACH] = {};
    for (uint first = task.lane; first < groups; first += HELD * CHAINS) FOR(u, HELD) {
        let group = first + u * CHAINS;
        if (group < groups) {
            Stored stored[EACH];
            FOR(c, EACH) stored[c] = AHEAD > 0 ? ahead[u][c] : Stored(rows[c], groups, group);
            var x = input(task.firstRow, groups, group);
            if (AHEAD > 0 && group + AHEAD * CHAINS < groups) {
                FOR(c, EACH) ahead[u][c] = Stored(rows[c], groups, group + AHEAD * CHAINS);
            }
            Levels levels[EACH];
            FOR(c, EACH) levels[c] = stored[c].decode();
            FOR(r, ROWS) {
                let now = x;
                if (r + 1 < ROWS) x = input(task.firstRow + r + 1, groups, group);
                FOR(c, EACH) sums[r][c] = levels[c].dot(now, sums[r][c]);
            }
        }
    }

    addChains(sums, task, t);
    for (uint at = t; at < ROWS * RESULTS; at += THREADS) finishOne(task, at, 1);
}
