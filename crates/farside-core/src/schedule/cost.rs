//! The cost model by which algorithms are chosen.
//!
//! A member sends one message and receives one at a time, and a message of `n` bytes takes `α + nβ`. We take
//! α = 1.3 µs and 1/β = 25 GB/s, as on HDR InfiniBand. The constants are the same on every network, so a reduction gives
//! the same bits wherever it runs. Times are in units of β, the time of one byte.

/// α: a message costs as much as this many bytes do.
pub const LATENCY: usize = 32 << 10;

/// Longer data in symmetric memory does not travel in a message. Its sender announces it, and the receiver gets it by RMA.
/// That adds a round trip, and saves the copies on both sides.
pub const EAGER_LIMIT: usize = 32 << 10;

/// The highest radix of Bruck's alltoall. It keeps a member's messages below four for each doubling of the team.
const MAX_RADIX: usize = 16;

/// How many members a long alltoall puts to at a time.
pub const PEERS_AT_A_TIME: usize = 16;

/// The rounds in which `count` members can hear from one: log2 of `count`, rounded up.
pub fn rounds(count: usize) -> usize {
    count.next_power_of_two().ilog2() as usize
}

/// Whether a reduction of `len` bytes, with this many levels of a hypercube to go, should halve the data at the next.
/// That costs one more message, on the way back, and halves the data of all later levels. Data that is fetched by RMA is
/// always halved, which also halves each member's arithmetic.
pub fn halves(len: usize, levels: usize) -> bool {
    len > EAGER_LIMIT || levels.saturating_sub(1) * len / 2 > LATENCY
}

/// Whether a broadcast should be a scatter and an allgather, instead of a binomial tree.
pub fn scatters(len: usize, count: usize) -> bool {
    2 * (rounds(count) * LATENCY + len - len / count) < rounds(count) * (LATENCY + len)
}

/// The radix at which Bruck's algorithm is fastest for blocks of `len` bytes. `None` if a put to each member is faster.
pub fn alltoall_radix(len: usize, count: usize) -> Option<usize> {
    let bruck = |radix: usize| {
        let weights = std::iter::successors(Some(1), |weight| Some(weight * radix));
        let digit = |weight: usize| {
            let values = radix.min(count.div_ceil(weight));
            (values - 1) * (LATENCY + count * len / values)
        };
        weights.take_while(|&weight| weight < count).map(digit).sum::<usize>()
    };
    // The puts lie between two barriers.
    let direct = (count - 1) * (LATENCY + len) + 2 * rounds(count) * LATENCY;
    let radices = (1..=MAX_RADIX.ilog2()).map(|bits| 1 << bits);
    radices
        .min_by_key(|&radix| bruck(radix))
        .filter(|&radix| len <= EAGER_LIMIT && bruck(radix) < direct)
}
