// The part of sample.slang's Row that draws a token in the portable arithmetic.

    float at(uint token) { return token < a.vocabulary ? tidyLogit(logits.read(token)) : -INFINITY; }
    float logTotal() { return portableLogTotal(logits, a.vocabulary, peak, t); }

    Mass kept(float logit, uint least, Mass lightest) {
        let one = massOf(logit, peak, tidy(reciprocal(temperature) * LOG2_E));
        return rankOf(logit) >= least && one >= lightest ? one : 0;
    }

    // The count, or if `weighed` the total weight, of the logits of at least this rank.
    Mass above(uint rank, bool weighed) {
        Mass sum = 0;
        EACH_LOGIT(sum += weighed ? kept(logit, rank, 0) : Mass(rankOf(logit) >= rank))
        return groupMass(sum, t);
    }

    uint threshold(Mass wanted, bool weighed) {
        uint rank = 0;
        [loop] for (uint bit = 1u << 31; bit != 0; bit >>= 1) {
            if ((rank | bit) <= rankOf(peak) && above(rank | bit, weighed) >= wanted) rank |= bit;
        }
        return rank;
    }

    // Only thread 0 returns the token.
    int draw(uint r) {
        uint least = 0;
        if (a.topK[r] > 0 && a.topK[r] < a.vocabulary) least = threshold(a.topK[r], false);
        if (a.topP[r] < 1) least = threshold(partOf(above(least, true), max(a.topP[r], 0)), true);

        // Each thread sums the weights of one range of tokens. Thread 0 then finds the range, and
        // the token within it.
        let run = tiles(a.vocabulary, THREADS);
        let lightest = fixedPoint(clamp(a.minP[r], 0, 1));
        Mass own = 0;
        for (uint i = 0; i < run; i++) own += kept(at(t * run + i), least, lightest);
        var left = partOf(groupMass(own, t), uniformDraw(a.seed[r], a.choice[r], a.position[r]));
        if (t != 0) return -1;

        uint chosen = 0;
        for (; chosen + 1 < THREADS && left >= masses[chosen]; chosen++) left -= masses[chosen];
        for (uint token = chosen * run; token < (chosen + 1) * run; token++) {
            left -= kept(at(token), least, lightest);
            if (left < 0) return token;
        }
        return -1;
    }
