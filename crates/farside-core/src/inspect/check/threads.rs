//! The vector clocks of one PE's threads, and of the objects through which they synchronise.
//!
//! The checker tells a PE's threads apart only if it can see how they synchronise, that is, in an instrumented
//! program. Threads that share a slot count as one thread, which can hide a race but never reports a false one.

use super::vector_clock::{Dimensions, join};
use crate::inspect::call::is_in_background;
use crate::os::instrumentation::Recorder;
use crate::pe::Pe;
use rustc_hash::FxHashMap;
use std::cell::Cell;

/// The slot of all plans and nonblocking collectives, whichever thread takes their steps.
const BACKGROUND: usize = 1;
/// When there are more objects than this, their clocks are merged.
const MAX_OBJECTS: usize = 1 << 14;

thread_local!(static OWN_SLOT: Cell<Option<usize>> = const { Cell::new(None) });

/// One slot.
#[derive(Clone, Default)]
pub struct Thread {
    /// Its index in every clock.
    pub index: u16,
    pub clock: Vec<u64>,
    users: usize,
}

impl Thread {
    #[inline]
    pub fn time(&self) -> u64 {
        self.clock[usize::from(self.index)]
    }

    /// Call this after passing the clock on, so that what the thread does next is unknown to the receiver.
    #[inline]
    pub fn tick(&mut self) {
        self.clock[usize::from(self.index)] += 1;
    }
}

pub struct Threads {
    slots: Vec<Thread>,
    /// The recorder, if the program is instrumented.
    pub recorder: Option<&'static Recorder>,
    /// Whether a plan or a nonblocking collective has been started.
    has_background: bool,
    /// By address: the join of the clocks that have been released to each mutex, barrier or the like.
    objects: FxHashMap<usize, Vec<u64>>,
    /// The join of the objects that have been forgotten.
    forgotten: Vec<u64>,
}

impl Threads {
    pub fn new(me: Pe, Dimensions { pes, slots }: Dimensions) -> Self {
        let slot = |slot: usize| Thread { index: (slot * pes + me.0) as u16, ..Thread::default() };
        let (recorder, has_background, objects, forgotten) = Default::default();
        Self { slots: (0..slots).map(slot).collect(), recorder, has_background, objects, forgotten }
    }

    /// Whether the PE has more than one thread that the checker tells apart.
    #[inline]
    pub fn are_several(&self) -> bool {
        self.recorder.is_some_and(|recorder| (recorder.has_threads)() != 0)
    }

    /// Whether several threads have the slot with this index in the clocks.
    pub fn is_shared(&self, index: u16) -> bool {
        self.slots.iter().any(|slot| slot.index == index && slot.users > 1)
    }

    /// The slot of the calling thread.
    #[inline]
    pub fn current_slot(&mut self) -> usize {
        match self.recorder {
            None => 0,
            Some(_) if is_in_background() => BACKGROUND,
            Some(_) => OWN_SLOT.get().unwrap_or_else(|| self.assign_slot()),
        }
    }

    #[cold]
    fn assign_slot(&mut self) -> usize {
        let candidates = (0..self.slots.len()).filter(|&slot| slot != BACKGROUND);
        // A slot that has never been used knows nothing, and so hides nothing.
        let load = |&slot: &usize| (self.slots[slot].users, self.slots[slot].clock.len().min(1));
        let slot = candidates.min_by_key(load).unwrap_or(0);
        self.slots[slot].users += 1;
        self.slot(slot);
        OWN_SLOT.set(Some(slot));
        slot
    }

    #[inline]
    fn slot(&mut self, slot: usize) -> &mut Thread {
        let pes = usize::from(self.slots[1].index - self.slots[0].index);
        let thread = &mut self.slots[slot];
        if thread.clock.is_empty() {
            thread.clock.resize((slot + 1) * pes, 0);
            thread.tick();
        }
        thread
    }

    /// The calling thread.
    #[inline]
    pub fn current(&mut self) -> &mut Thread {
        let slot = self.current_slot();
        self.slot(slot)
    }

    /// Notes that the calling thread ends.
    pub fn end(&mut self) {
        if let Some(slot) = OWN_SLOT.take() {
            self.slots[slot].users = self.slots[slot].users.saturating_sub(1);
        }
    }

    /// Passes the calling thread's clock to the threads that acquire `object` from now on.
    pub fn release(&mut self, object: usize) {
        if self.objects.len() == MAX_OBJECTS {
            self.objects.drain().for_each(|(_, clock)| join(&mut self.forgotten, &clock));
        }
        let slot = self.current_slot();
        self.slot(slot);
        join(self.objects.entry(object).or_default(), &self.slots[slot].clock);
        self.slots[slot].tick();
    }

    pub fn acquire(&mut self, object: usize) {
        let slot = self.current_slot();
        self.slot(slot);
        for clock in self.objects.get(&object).into_iter().chain([&self.forgotten]) {
            join(&mut self.slots[slot].clock, clock);
        }
    }

    fn pass(&mut self, from: usize, to: usize) {
        if self.recorder.is_some() && from != to {
            let clock = self.slot(from).clock.clone();
            join(&mut self.slot(to).clock, &clock);
            self.slot(from).tick();
        }
    }

    /// Notes that the calling thread starts a plan or a nonblocking collective.
    pub fn start_background(&mut self) {
        self.has_background = self.recorder.is_some();
        let slot = self.current_slot();
        self.pass(slot, BACKGROUND);
    }

    /// Notes that the calling thread has found such work to have ended.
    pub fn join_background(&mut self) {
        let slot = self.current_slot();
        self.pass(BACKGROUND, slot);
    }

    /// Whether another thread, or background work, may access this PE's private memory.
    #[inline]
    pub fn share_private_memory(&self) -> bool {
        self.has_background || self.are_several()
    }
}
