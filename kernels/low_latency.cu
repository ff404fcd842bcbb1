// A whole collective in one kernel, for few tokens. Nobody meets, and nothing waits for a flag.
//
// The matrix is cut into pieces of one vector for each lane, and each piece has an owner.
//
//                 first trip              then the owner            second trip
//   one-shot      to every rank           (every rank) adds
//   two-shot      to the owner            adds                      to every rank
//   scatter       to the owner            adds
//   gather        from the owner to all
//
// A warp depends only on the same warp of the other ranks, and sends all it has before it waits.
// The last warp of each block does none of this, but checks that the ranks are in the same round.
#include "fp8.cuh"
#include "inbox.cuh"
#include "row_sums.cuh"
#include "totals.cuh"

enum Mode : int { kOneShot, kTwoShot, kScatter, kGather };
enum Verdict : int { kPending, kInStep, kFailed };

constexpr Mode kMode = Mode(DG_MODE);
constexpr Type kWire = DG_WIRE;
constexpr int kCount = 16 / size_of(kWire);
constexpr int kQuickPolls = 64;
constexpr bool kNorms = DG_NORMS;
constexpr int kQuantizedTo = DG_QUANTIZED_TO;  // an Fp8, to which the norm is scaled, or -1
// The usual case has a short path, because each block runs its code once, from a cold cache: all
// matrices are whole, aligned vectors of the type that is sent, and there is only `c` to add.
constexpr bool kPlain = DG_PLAIN;

using Values = float[kCount];
using Sent = Vector<kWire, kCount>;

struct Shared {
    u32 round;
    volatile Verdict verdict;
    TeamSums squares;
};

// Barriers of the whole block. The first two are __syncthreads' and TeamSums'.
enum Event : int { kRoundKnown = 2, kAllSent };

template <Event event>
DG_INLINE void arrive_at() {
    __syncwarp();
    asm volatile("bar.arrive %0, %1;" ::"n"(int(event)), "r"(blockDim.x) : "memory");
}

template <Event event>
DG_INLINE void wait_at() {
    __syncwarp();
    asm volatile("bar.sync %0, %1;" ::"n"(int(event)), "r"(blockDim.x) : "memory");
}

// Announces the round as a large one does, but only results wait for the peers' announcements.
DG_INLINE void keep_in_step(const ExchangeArguments& arguments, Shared& shared, bool poisoned) {
    Control* control = arguments.control;
    const u32 round = shared.round, plan = arguments.plan;
    const int peer = lane();
    const bool is_peer = peer < arguments.ranks && peer != arguments.rank;
    u32 was_busy = 0;
    if (blockIdx.x == 0) {
        if (is_peer) post(arguments.announcements[peer] + round % 2, announcement(plan, round));
        if (peer == 0) post(&control->plan, plan), was_busy = atomicExch(&control->busy, 1);
    }
    const bool heard = !is_peer || hear(control, peer, plan, round);
    if (was_busy) give_up(control, kRoundsOverlap, arguments.rank);
    shared.verdict = __all_sync(kWholeWarp, heard && !poisoned && !was_busy) ? kInStep : kFailed;
    // Every peer's kernel has started. But where ranks share a GPU, its other blocks may need SMs.
    if (arguments.has_gpu_to_itself) admit_next_kernel();
    wait_at<kAllSent>();
    if (peer == 0 && atomicInc(&control->blocks_done, gridDim.x - 1) == gridDim.x - 1)
        control->round = round, control->busy = 0;
}

// One lane's vector of a piece.
struct Place {
    int row, vector, owner;
    u32 offset;  // within a sender's part of an inbox
    bool exists;
};

struct Worker {
    const ExchangeArguments& arguments;
    Shared& shared;
    const int team, team_warp;
    const Place first = place_of(team, team_warp);
    u32 half = 0;  // where this round's half of an inbox starts
    u32 largest = 0;

    // A team takes whole batches of pieces. With a norm, a batch is a row.
    DG_INLINE Place place_of(int batch, int index) const {
        const int piece = batch * arguments.batch_pieces + index;
        Place place{piece / arguments.row_pieces, piece % arguments.row_pieces * 32 + lane()};
        place.exists = index < arguments.batch_pieces && place.row < arguments.rows &&
                       place.vector < arguments.row_vectors;
        int owned = piece;
        if constexpr (kMode == kOneShot) {
            place.owner = arguments.rank;
        } else if constexpr (kMode == kTwoShot) {
            place.owner = piece % arguments.ranks, owned = piece / arguments.ranks;
        } else if (place.exists) {
            while (place.row >= arguments.first_rows[place.owner + 1]) ++place.owner;
            owned -= arguments.first_rows[place.owner] * arguments.row_pieces;
        }
        place.offset = (owned * 32 + lane()) * 16;
        return place;
    }

    template <class Body, class Then>
    DG_INLINE void for_each_place(Body body, Then after_batch) const {
        Place place = first;
#pragma unroll 1
        for (int batch = team, index = team_warp; batch < arguments.batches;) {
            if (place.exists) body(place);
            if ((index += arguments.team_warps) >= arguments.batch_pieces) {
                after_batch(batch);
                batch += arguments.teams, index = team_warp;
                if (batch >= arguments.batches) break;
            }
            place = place_of(batch, index);
        }
    }

    DG_INLINE bool owns(const Place& place) const { return place.owner == arguments.rank; }

    // In a gather the source, and in a scatter the result, has only this rank's rows.
    DG_INLINE int own_row(const Place& place, Mode mode) const {
        return place.row - (kMode == mode ? arguments.first_rows[arguments.rank] : 0);
    }

    DG_INLINE const u8* source(const Place& place) const {
        const Matrix& matrix = arguments.source;
        return matrix.data + own_row(place, kGather) * matrix.row_stride + 16 * place.vector;
    }

    DG_INLINE u8* inbox(int sender, u32 offset) const {
        return arguments.inbox + (half + sender * arguments.part_bytes + offset);
    }

    DG_INLINE void send(int receiver, u32 offset, Parcel parcel) const {
        post_parcel(arguments.outboxes[receiver] + (half + offset), parcel);
    }

    // Each rank starts with another peer, so that no link has all of them at once.
    DG_INLINE void send_to_peers(u32 offset, Parcel parcel) const {
#pragma unroll 1
        for (int peer = arguments.rank + 1, left = arguments.ranks - 1; left > 0; ++peer, --left)
            send(peer - (peer >= arguments.ranks ? arguments.ranks : 0), offset, parcel);
    }

    DG_INLINE bool is_in_step() const {
        while (shared.verdict == kPending) {
        }
        return shared.verdict == kInStep;
    }

    // `poll` gives a rank that it still waits for, or -1. A rank that has not even announced the
    // round is the one to blame, so that verdict comes first.
    template <class Poll>
    DG_INLINE bool await(Poll poll) const {
        int missing = 0;
#pragma unroll 1
        for (int i = 0; i < kQuickPolls && missing >= 0; ++i) missing = poll();
        if (!is_in_step()) return false;
        return missing < 0 || wait_until(arguments.control, missing, [&] { return poll() < 0; });
    }

    DG_INLINE Parcel receive(int sender, u32 offset) const {
        Parcel parcel;
        u8* address = inbox(sender, offset);
        if (!await([&] { return (parcel = peek_parcel(address)).has_come() ? -1 : sender; }))
            return {kVacant, kVacant};
        vacate(address);
        return parcel;
    }

    DG_INLINE void add_parts(const Place& place, Values& totals) const {
        constexpr int kInFlight = DG_IN_FLIGHT;
#pragma unroll
        for (float& total : totals) total = -0.0f;
#pragma unroll 1
        for (int start = 0; start < arguments.ranks; start += kInFlight) {
            Parcel parts[kInFlight];
            const int count = arguments.ranks - start, own = arguments.rank - start;
            const bool complete = await([&] {
                int missing = -1;
#pragma unroll
                for (int i = 0; i < kInFlight; ++i)
                    if (i < count)
                        parts[i] =
                            peek_parcel(i == own ? source(place) : inbox(start + i, place.offset));
#pragma unroll
                for (int i = 0; i < kInFlight; ++i)
                    if (i < count && i != own && !parts[i].has_come()) missing = start + i;
                return missing;
            });
#pragma unroll
            for (int i = 0; i < kInFlight && i < count; ++i)
                if (i != own) vacate(inbox(start + i, place.offset));
            add_terms<kInFlight>(totals, count, !kPlain && arguments.epilogue.pairwise,
                                 [&](int i, int j) { return parts[i].values<kWire>().get(j); });
            if (!complete)
#pragma unroll
                for (float& total : totals) total = __uint_as_float(0x7fffffff);
        }
    }

    DG_INLINE void load(Values& values, const Matrix& matrix, int row, const Place& place) const {
        if constexpr (kPlain) {
            const auto vector = *vector_at(matrix, row, place);
#pragma unroll
            for (int i = 0; i < kCount; ++i) values[i] = vector.get(i);
        } else {
            load_row(values, matrix, row, place.vector * kCount, valid(place));
        }
    }

    DG_INLINE Sent* vector_at(const Matrix& matrix, int row, const Place& place) const {
        return reinterpret_cast<Sent*>(matrix.data + row * matrix.row_stride) + place.vector;
    }

    DG_INLINE int valid(const Place& place) const {
        return arguments.result.columns - place.vector * kCount;
    }

    template <class Rounded>
    DG_INLINE void keep_valid(Values& values, Rounded rounded, const Place& place) const {
#pragma unroll
        for (int i = 0; i < kCount; ++i)
            values[i] = kPlain || i < valid(place) ? rounded.get(i) : 0;
    }

    DG_INLINE void send_own(const Place& place, Parcel parcel) const {
        if constexpr (kMode == kOneShot || kMode == kGather)
            send_to_peers(place.offset, parcel.unlike_marker());
        else
            send(place.owner, place.offset, parcel.unlike_marker());
    }

    DG_INLINE bool sends(const Place& place) const {
        return place.exists && owns(place) == (kMode == kOneShot || kMode == kGather);
    }

    DG_INLINE void broadcast_total(const Place& place) const {
        float totals[kCount];
        add_parts(place, totals);
        const Parcel total = Parcel::of(Sent::rounded(totals)).unlike_marker();
        send_to_peers(arguments.second_trip + place.offset, total);
        send(arguments.rank, arguments.second_trip + place.offset, total);
    }

    DG_INLINE void keep_gathered(const Place& place) const {
        Parcel parcel =
            owns(place) ? peek_parcel(source(place)) : receive(place.owner, place.offset);
        if (!is_in_step()) parcel = {kVacant, kVacant};
        *vector_at(arguments.result, place.row, place) = parcel.values<kWire>();
    }

    // Leaves the rounded results in `totals`.
    DG_INLINE void write_result(const Place& place, Values& totals) {
        const Epilogue& epilogue = arguments.epilogue;
        const int row = own_row(place, kScatter);
        Sent c;
        if (kPlain && epilogue.c.data) c = *vector_at(epilogue.c, row, place);  // during the wait
        if constexpr (kMode == kTwoShot) {
            const Parcel total = receive(place.owner, arguments.second_trip + place.offset);
#pragma unroll
            for (int i = 0; i < kCount; ++i) totals[i] = total.values<kWire>().get(i);
        } else {
            add_parts(place, totals);
        }
        auto keep = [&](auto rounded) { keep_valid(totals, rounded, place); };
        if constexpr (kPlain) {
#pragma unroll
            for (int i = 0; i < kCount; ++i)
                if (epilogue.c.data) totals[i] += epilogue.beta * c.get(i);
            keep(*vector_at(arguments.result, row, place) = Sent::rounded(totals));
        } else {
            write_totals(totals, epilogue, arguments.result, row, place.vector * kCount,
                         valid(place), largest);
            with_type(arguments.result.type,
                      [&](auto tag) { keep(Vector<tag.value, kCount>::rounded(totals)); });
        }
    }

    // Neighbouring lanes hold a block. Those beyond the row's end have left, and are not asked.
    template <Fp8 format>
    DG_INLINE void write_quantized(Values& values, const Place& place) const {
        constexpr int kLanes = kScaleBlock / kCount;
        with_type(kPlain ? kWire : arguments.result.type, [&](auto tag) {
            keep_valid(values, Vector<tag.value, kCount>::rounded(values), place);
        });
        u32 bits = 0;
#pragma unroll
        for (const float value : values) bits = max(bits, magnitude_bits(value));
        const int within = lane() % kLanes, block = place.vector / kLanes;
        const int present = min(kLanes, arguments.row_vectors - block * kLanes);
        const u32 lanes = kWholeWarp >> (32 - present) << (lane() - within);
        const Divisor divisor = Divisor::of(scale_for<format>(largest_among(lanes, bits)));
        if (within == 0)
            store_element<kFp32>(arguments.normed_scale.at(place.row, block), divisor.scale);
        const uint2 bytes =
            pack_eight<format>([&](int i) { return divisor.divide(values[i % kCount]); });
        store_fp8<kCount>(arguments.normed, place.row, place.vector * kCount, bytes);
    }

    // `values` are this lane's last results, and `squares` the sum of the squares of all its own.
    DG_INLINE void normalise(int row, Values& values, float squares, int turn) {
        const int warps = arguments.team_warps, blocks = arguments.team_blocks;
        const float total =
            shared.squares.sum(squares, turn, blocks, blockDim.x / 32 - 1, team_warp);
        const float scale = rsqrtf(total / arguments.result.columns + arguments.eps);
        Place place{row, team_warp * 32 + lane()};
#pragma unroll 1
        for (; place.vector < arguments.row_vectors; place.vector += 32 * warps) {
            Values own, weights;
            load(weights, arguments.weight, 0, place);
            if (place.vector + 32 * warps < arguments.row_vectors) {
                load(own, arguments.result, row, place);
            } else {
#pragma unroll
                for (int i = 0; i < kCount; ++i) own[i] = values[i];
            }
#pragma unroll
            for (int i = 0; i < kCount; ++i) own[i] = own[i] * scale * weights[i];
            if constexpr (kQuantizedTo >= 0)
                write_quantized<Fp8(kQuantizedTo)>(own, place);
            else if constexpr (kPlain)
                *vector_at(arguments.normed, row, place) = Sent::rounded(own);
            else
                store_row(own, arguments.normed, row, place.vector * kCount, valid(place), largest,
                          false);
        }
    }

    DG_INLINE void write_results() {
        Values values;
        float squares = 0;
        int turn = 0;
        for_each_place(
            [&](const Place& place) {
                if (kMode == kScatter && !owns(place)) return;
                if constexpr (kNorms)
                    asm volatile("prefetch.global.L1 [%0];" ::"l"(
                        arguments.weight.at(0, place.vector * kCount)));
                write_result(place, values);
#pragma unroll
                for (const float value : values) squares += value * value;
            },
            [&](int row) {
                __syncwarp();
                if constexpr (kNorms) normalise(row, values, squares, turn++);
                squares = 0;
            });
        if (!kPlain && arguments.epilogue.amax) report_amax(arguments.epilogue.amax, largest);
    }
};

extern "C" __global__ void __launch_bounds__(DG_THREADS, 1)
    distgemm_exchange(const __grid_constant__ ExchangeArguments arguments) {
    __shared__ Shared shared;
    const int warp = uniform(threadIdx.x / 32), warps = blockDim.x / 32 - 1;
    const int blocks = kNorms ? arguments.team_blocks : 1, block = blockIdx.x;
    Worker worker{arguments, shared, block / blocks, block % blocks * warps + warp};
    shared.squares.init(blocks);

    // Our own GEMM admits this kernel only once all before it have ended. So behind it, the ranks
    // can hear each other while they multiply.
    if (!arguments.follows_own_gemm) follow_previous_kernel(true);
    Parcel parcel;
    if (warp == warps) {
        const bool poisoned = peek(&arguments.control->poisoned);
        shared.round = peek(&arguments.control->round) + 1, shared.verdict = kPending;
        arrive_at<kRoundKnown>();
        return keep_in_step(arguments, shared, poisoned);
    }
    follow_previous_kernel(true);
    if (worker.sends(worker.first)) parcel = peek_parcel(worker.source(worker.first));
    wait_at<kRoundKnown>();

    auto nothing = [](int) {};
    bool fetched = worker.first.exists;
    worker.half = shared.round % 2 * arguments.half_bytes;
    worker.for_each_place(
        [&](const Place& place) {
            if (worker.sends(place))
                worker.send_own(place, fetched ? parcel : peek_parcel(worker.source(place)));
            fetched = false;
        },
        nothing);
    arrive_at<kAllSent>();
    if constexpr (kMode == kTwoShot)
        worker.for_each_place(
            [&](const Place& place) {
                if (worker.owns(place)) worker.broadcast_total(place);
            },
            nothing);
    if constexpr (kMode == kGather)
        worker.for_each_place([&](const Place& place) { worker.keep_gathered(place); }, nothing);
    else
        worker.write_results();
}
