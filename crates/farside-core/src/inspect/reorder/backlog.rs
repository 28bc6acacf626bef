//! The operations that one stream is holding back.
//!
//! Invariant: an operation reaches the stream below only after the operations that it must follow.
//! Those are the puts and atomics issued to the same PE before an earlier fence and, for a signal,
//! its payload.

use super::delays::{DelayGenerator, Role};
use crate::kernel::bytes::{Bytes, Read};
use crate::memory::Offset;
use crate::pe::Pe;
use crate::protocol::stream::{Action, Returns, Stream};
use std::collections::{BTreeMap, BTreeSet};
use std::mem::MaybeUninit;
use std::time::{Duration, Instant};

/// Limits on the number of held operations, and on the total bytes copied from their sources.
const MAX_OPERATIONS: usize = 4096;
const MAX_COPIED_BYTES: usize = 8 << 20;
/// If a blocking put is longer than this, only its last `MAX_HELD_TAIL` bytes are held, and the
/// rest is delivered at once.
const MAX_HELD_TAIL: usize = MAX_COPIED_BYTES / 2;

/// Identifies a held operation: its target PE, whether fences order it, and its sequence number.
type OperationId = (Pe, bool, u64);

struct HeldOperation {
    offset: Offset,
    action: Action<'static>,
    /// A copy of a put's source, made when the program is allowed to reuse the original.
    copy: Option<Box<[MaybeUninit<u8>]>>,
    /// The sequence number at the last fence before this operation. Writes with lower numbers must
    /// be delivered first.
    fenced: u64,
    /// For a signal, the put that must be delivered first.
    payload: Option<OperationId>,
    delay: Duration,
    due: Instant,
    /// The longest that a quiet delays this operation, if it is the slowest one held.
    quiet_delay: Duration,
}

pub struct Backlog {
    below: Stream,
    delays: DelayGenerator,
    /// Generates `quiet_delay`. It is separate from `delays` because it counts the writes to data
    /// as well as those to flags.
    quiet_delays: DelayGenerator,
    held: BTreeMap<OperationId, HeldOperation>,
    by_time: BTreeSet<(Instant, OperationId)>,
    issued: u64,
    fenced: u64,
    copied: usize,
}

fn copy_of(source: Bytes<Read>) -> Box<[MaybeUninit<u8>]> {
    let mut copy = Box::new_uninit_slice(source.len());
    // SAFETY: the range is only written.
    unsafe { Bytes::of_uninit(&mut copy) }.copy_from(source);
    copy
}

impl Backlog {
    pub fn new(below: Stream, seed: u64) -> Self {
        Self {
            below,
            delays: DelayGenerator::new(seed),
            quiet_delays: DelayGenerator::new(!seed),
            held: BTreeMap::new(),
            by_time: BTreeSet::new(),
            issued: 0,
            fenced: 0,
            copied: 0,
        }
    }

    /// Holds an operation or passes it on. `action`'s buffer is used after this returns only if
    /// `returns` is [`Returns::Started`].
    pub fn issue(&mut self, pe: Pe, offset: Offset, action: Action<'static>, returns: Returns) {
        let role = |len, offset| if len <= 8 { Role::Flag(offset) } else { Role::Data };
        match action {
            Action::Put(source, Some((word, signal))) => {
                let payload = self.put(pe, offset, source, Role::Data, returns);
                let change = Action::Atomic(8, signal.into(), None);
                self.hold((pe, word), change, Role::Flag(word), payload, false);
            }
            Action::Put(source, None) => {
                self.put(pe, offset, source, role(source.len(), offset), returns);
            }
            Action::Atomic(_, _, None) => {
                self.hold((pe, offset), action, Role::Flag(offset), None, false);
            }
            _ if returns == Returns::Started => {
                self.hold((pe, offset), action, Role::Data, None, false);
            }
            _ => self.pass(pe, offset, action, self.fenced),
        }
        self.make_room();
    }

    fn put(
        &mut self,
        pe: Pe,
        offset: Offset,
        source: Bytes<'static, Read>,
        role: Role,
        returns: Returns,
    ) -> Option<OperationId> {
        if source.is_empty() {
            return None;
        }
        let copies = returns == Returns::Done;
        let head = if copies { source.len().saturating_sub(MAX_HELD_TAIL) } else { 0 };
        if head > 0 {
            self.pass(pe, offset, Action::Put(source.part(0, head), None), self.fenced);
        }
        let tail = Action::Put(source.part(head, source.len() - head), None);
        self.hold((pe, Offset(offset.0 + head as u64)), tail, role, None, copies)
    }

    fn hold(
        &mut self,
        (pe, offset): (Pe, Offset),
        action: Action<'static>,
        role: Role,
        payload: Option<OperationId>,
        copies: bool,
    ) -> Option<OperationId> {
        let delay = self.delays.delay(role);
        let fenced = self.fenced;
        if delay.is_zero() {
            if let Some(payload) = payload {
                self.deliver(payload);
            }
            self.pass(pe, offset, action, fenced);
            return None;
        }
        let copy = match action {
            Action::Put(source, _) if copies => Some(copy_of(source)),
            _ => None,
        };
        self.copied += copy.as_ref().map_or(0, |copy| copy.len());
        let key = (pe, !matches!(action, Action::Get(_)), self.issued);
        let due = Instant::now() + delay;
        self.issued += 1;
        let quiet_delay = self.quiet_delays.delay(Role::Flag(offset));
        self.held.insert(
            key,
            HeldOperation { offset, action, copy, fenced, payload, delay, due, quiet_delay },
        );
        self.by_time.insert((due, key));
        Some(key)
    }

    fn make_room(&mut self) {
        while self.held.len() > MAX_OPERATIONS || self.copied > MAX_COPIED_BYTES {
            self.deliver(self.by_time.first().expect("it holds some").1);
        }
    }

    /// Passes an operation to the stream below. Unless it is a get, first delivers the held writes
    /// to `pe` whose numbers are below `fenced`.
    fn pass(&mut self, pe: Pe, offset: Offset, action: Action, fenced: u64) {
        if !matches!(action, Action::Get(_)) {
            let earlier = self.held.range((pe, true, 0)..(pe, true, fenced));
            self.deliver_all(earlier.map(|(&key, held)| (held.fenced, held.delay, key)).collect());
        }
        self.below.perform(pe, offset, action);
        // The fence makes the target see operations in the order chosen here.
        self.below.fence();
    }

    /// Delivers operations, given as `(fenced, delay, key)`. They go in the order of their fences
    /// and, between two fences, in the order of their delays.
    fn deliver_all(&mut self, mut operations: Vec<(u64, Duration, OperationId)>) {
        operations.sort_unstable();
        operations.into_iter().for_each(|(_, _, key)| self.deliver(key));
    }

    fn deliver(&mut self, key: OperationId) {
        let Some(mut held) = self.held.remove(&key) else { return };
        self.by_time.remove(&(held.due, key));
        if let Some(payload) = held.payload {
            self.deliver(payload);
        }
        self.copied -= held.copy.as_ref().map_or(0, |copy| copy.len());
        let action = match &mut held.copy {
            // SAFETY: `copy_of` has written every byte.
            Some(copy) => Action::Put(unsafe { Bytes::of_filled(copy) }, None),
            None => held.action,
        };
        self.pass(key.0, held.offset, action, held.fenced);
    }

    pub fn fence(&mut self) {
        self.fenced = self.issued;
    }

    pub fn free_sources(&mut self) {
        let borrowed = |(&key, held): (&OperationId, &HeldOperation)| match held.action {
            Action::Put(source, _) if held.copy.is_none() => Some((key, source)),
            _ => None,
        };
        for (key, source) in self.held.iter().filter_map(borrowed).collect::<Vec<_>>() {
            match self.held.get_mut(&key) {
                Some(held) if self.copied + source.len() <= MAX_COPIED_BYTES => {
                    held.copy = Some(copy_of(source));
                    self.copied += source.len();
                }
                _ => self.deliver(key),
            }
        }
    }

    /// Delivers the operations to the `chosen` PEs, but sleeps before the slowest one. Otherwise a
    /// quiet right after a signal would deliver the overtaken data before any peer could notice
    /// that it was missing.
    pub fn quiet_on(&mut self, chosen: &dyn Fn(Pe) -> bool) {
        let operations = self.held.iter().filter(|(key, _)| chosen(key.0));
        let mut operations: Vec<_> =
            operations.map(|(&key, held)| (held.fenced, held.delay, key)).collect();
        if let Some(slowest) = (0..operations.len()).max_by_key(|&i| operations[i].1) {
            let (_, _, key) = operations.swap_remove(slowest);
            let follows = |(_, _, other): &(_, _, OperationId)| {
                let held = &self.held[other];
                held.payload == Some(key) || key.1 && other.0 == key.0 && held.fenced > key.2
            };
            let (late, early): (Vec<_>, Vec<_>) = operations.into_iter().partition(follows);
            self.deliver_all(early);
            if let Some(held) = self.held.get(&key) {
                self.below.flush();
                std::thread::sleep(
                    held.quiet_delay.min(held.due.saturating_duration_since(Instant::now())),
                );
            }
            self.deliver(key);
            self.deliver_all(late);
        }
        self.below.quiet_on(chosen);
    }

    /// When the next held operation is due.
    pub fn next_due(&self) -> Option<Instant> {
        Some(self.by_time.first()?.0)
    }

    /// Delivers the operations that are due by `now`.
    pub fn deliver_due(&mut self, now: Instant) {
        while let Some(&(_, key)) = self.by_time.first().filter(|(due, _)| *due <= now) {
            self.deliver(key);
        }
        self.below.flush();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::stream::StreamLayer;
    use crate::transport::shm::Signal;
    use std::sync::{Arc, Mutex};

    /// Lists the offsets that arrive.
    #[derive(Default)]
    struct Arrivals(Mutex<Vec<u64>>);

    impl StreamLayer for Arrivals {
        unsafe fn issue(&self, _: Pe, offset: Offset, _: Action, _: Returns) {
            self.0.lock().unwrap().push(offset.0);
        }
        fn fence(&self) {}
        fn flush(&self) {}
        fn free_sources(&self) {}
        fn quiet_on(&self, _: &dyn Fn(Pe) -> bool) {}
    }

    /// Runs a random program. Returns the order of arrival, and each put's PE and count of fences.
    /// Put `i` goes to offset `2 i`, and its signal, if it has one, to `2 i + 1`.
    fn run(program: u64, seed: u64) -> (Vec<u64>, Vec<(Pe, usize)>) {
        let mut random = fastrand::Rng::with_seed(program);
        let arrivals = Arc::<Arrivals>::default();
        let mut backlog = Backlog::new(Stream(arrivals.clone()), seed);
        let mut puts = vec![];
        let mut fences = 0;
        for i in 0..200 {
            let (pe, source) =
                (Pe(random.usize(..3)), Bytes::of(&[0u8; 16][..random.usize(1..16)]));
            let signal = random.bool().then_some((Offset(2 * i + 1), Signal::Add(1)));
            backlog.issue(pe, Offset(2 * i), Action::Put(source, signal), Returns::Done);
            puts.push((pe, fences));
            if random.usize(..10) == 0 {
                backlog.fence();
                fences += 1;
            }
        }
        backlog.quiet_on(&|_| true);
        assert!(backlog.next_due().is_none() && backlog.copied == 0);
        (std::mem::take(&mut arrivals.0.lock().unwrap()), puts)
    }

    #[test]
    fn everything_arrives_out_of_order_but_within_fences_and_before_its_signal() {
        for program in 0..50 {
            let (order, puts) = run(program, program + 1);
            assert!(!order.is_sorted());
            assert_eq!(order.iter().filter(|offset| *offset % 2 == 0).count(), puts.len());
            let mut fences = [0; 3];
            for (at, &offset) in order.iter().enumerate() {
                let (Pe(pe), before) = puts[offset as usize / 2];
                assert!(std::mem::replace(&mut fences[pe], before) <= before);
                assert!(offset % 2 == 0 || order[..at].contains(&(offset - 1)));
            }
        }
    }

    #[test]
    fn a_seed_repeats_the_order() {
        assert_eq!(run(1, 5).0, run(1, 5).0);
        assert_ne!(run(1, 5).0, run(1, 6).0);
    }
}
