//! How long each operation is held back. The choices depend only on the seed and on the operations.

use crate::memory::Offset;
use std::time::Duration;

/// The longest delay. It gives a peer that is asleep or descheduled time to see the writes that
/// overtook the operation.
const LONG: Duration = Duration::from_millis(10);
const COUNTERS: usize = 256;

/// What an operation is likely to be for.
#[derive(Clone, Copy)]
pub enum Role {
    /// A correct program forces its delivery with a quiet or a signal, so a long delay does not
    /// slow the program down.
    Data,
    /// Some PE may be waiting for this word.
    Flag(Offset),
}

/// Chooses the delays for one stream.
pub struct DelayGenerator {
    random: fastrand::Rng,
    /// How often the words that hash to each counter have been written.
    writes: Box<[u16; COUNTERS]>,
}

impl DelayGenerator {
    pub fn new(seed: u64) -> Self {
        Self { random: fastrand::Rng::with_seed(seed), writes: Box::new([0; COUNTERS]) }
    }

    pub fn delay(&mut self, role: Role) -> Duration {
        let draw = self.random.u32(..256);
        let long = LONG.mul_f32(0.5 + self.random.f32() / 2.0);
        let Role::Flag(Offset(word)) = role else {
            return if draw < 32 { Duration::ZERO } else { long };
        };
        // A word's first writes get long delays, to find a bug within a few rounds. Later ones
        // mostly get short delays, so that a million rounds still end.
        let writes = &mut self.writes[(word.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as usize];
        *writes = writes.saturating_add(1);
        match draw {
            0 => long,
            1..128 => long / u32::from(*writes).div_ceil(8).pow(2).min(256),
            _ => Duration::ZERO,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_seed_repeats_its_choices_and_another_differs() {
        let choices = |seed| {
            let mut delays = DelayGenerator::new(seed);
            let role = |i: u64| {
                if i.is_multiple_of(3) { Role::Data } else { Role::Flag(Offset(i % 5 * 8)) }
            };
            (0..1000).map(|i| delays.delay(role(i))).collect::<Vec<_>>()
        };
        assert_eq!(choices(7), choices(7));
        assert_ne!(choices(7), choices(8));
        assert!(choices(7).iter().all(|&delay| delay <= LONG));
    }
}
