//! Termination detection, for a job whose PEs exit without finalizing.
//!
//! Such a PE stays, and its network thread goes on serving its memory, until every PE has exited. The PEs form a
//! tree under PE 0. News of the first exit is broadcast along the tree. From then on each PE tells its parent whenever the
//! activity of its subtree changes. When all have exited, PE 0 sends a release down. When all that have not exited
//! are waiting, PE 0 ends the job. A job that finalizes sends none of this.

use super::wire::{Activity, Notice};
use crate::error::{Error, Result};
use crate::pe::Pe;
use std::collections::HashSet;
use std::time::{Duration, Instant};

/// The number of children that a PE has.
const FAN_OUT: usize = 4;
/// How long all PEs must be waiting before the job fails. Reports are a little old, and a message may be on its way.
const STALL: Duration = Duration::from_secs(1);

/// One PE's state.
pub struct Termination {
    me: Pe,
    size: usize,
    /// The first PE that this one has heard to have exited.
    first: Option<Pe>,
    /// The PEs that have told this one of their own exit, and this one once it has exited.
    exited: HashSet<Pe>,
    /// The PEs that this one has told of its own exit, and those that it has pinged so that they
    /// will tell it of theirs.
    told: HashSet<Pe>,
    asked: HashSet<Pe>,
    children: [Activity; FAN_OUT],
    /// What the parent knows of this subtree, and since when.
    reported: (Activity, Option<Instant>),
    is_released: bool,
    unsent: Vec<(Pe, Notice)>,
}

impl Termination {
    pub fn new(me: Pe, size: usize) -> Self {
        let (first, exited, told, asked, is_released, unsent) = Default::default();
        let is_there = |child| FAN_OUT * me.0 + 1 + child < size;
        let children =
            std::array::from_fn(
                |child| if is_there(child) { Activity::Busy } else { Activity::Exited },
            );
        let reported = (Activity::Busy, None);
        Self { me, size, first, exited, told, asked, children, reported, is_released, unsent }
    }

    fn parent(&self) -> Option<Pe> {
        Some(Pe(self.me.0.checked_sub(1)? / FAN_OUT))
    }

    fn children(&self) -> impl Iterator<Item = Pe> + use<> {
        (FAN_OUT * self.me.0 + 1..self.size).take(FAN_OUT).map(Pe)
    }

    /// Whether this PE knows of any exit.
    #[inline]
    pub fn is_under_way(&self) -> bool {
        self.first.is_some()
    }

    /// Whether `pe` has said that it has exited.
    pub fn has_exited(&self, pe: Pe) -> bool {
        self.exited.contains(&pe)
    }

    /// Whether this PE's process may end, once its notices have been sent.
    pub fn is_released(&self) -> bool {
        self.is_released && self.unsent.is_empty()
    }

    /// Notes that this PE's program has exited.
    pub fn exit(&mut self) {
        self.exited.insert(self.me);
        self.broadcast(self.me);
    }

    /// Notes that this PE talks with `pe`, so `pe` must hear of this PE's exit.
    #[inline]
    pub fn introduce(&mut self, pe: Pe) {
        if self.is_under_way()
            && !self.is_released
            && self.has_exited(self.me)
            && self.told.insert(pe)
        {
            self.unsent.push((pe, Notice::Exited(self.me)));
        }
    }

    /// Whether this PE must ping `pe`, for which it is waiting. A PE tells of its exit only those that it
    /// has talked with. This returns true once for each PE.
    pub fn should_ask(&mut self, pe: Pe) -> bool {
        self.asked.insert(pe)
    }

    fn broadcast(&mut self, exited: Pe) {
        if self.first.is_none() {
            self.first = Some(exited);
            let neighbours = self.parent().into_iter().chain(self.children());
            self.unsent.extend(neighbours.map(|pe| (pe, Notice::Exited(exited))));
        }
    }

    fn release(&mut self) {
        if !std::mem::replace(&mut self.is_released, true) {
            self.unsent.extend(self.children().map(|pe| (pe, Notice::Release)));
        }
    }

    pub fn hear(&mut self, from: Pe, notice: Notice) {
        match notice {
            Notice::Exited(pe) => {
                self.exited.extend((pe == from).then_some(pe));
                self.broadcast(pe);
            }
            Notice::Subtree(activity) => {
                if let Some(child) = self.children().position(|pe| pe == from) {
                    self.children[child] = activity;
                }
            }
            Notice::Release => self.release(),
        }
    }

    /// Takes this PE's own activity, and returns the notices to send. It fails on PE 0 if the job can never end.
    pub fn advance(&mut self, own: Activity, now: Instant) -> Result<Vec<(Pe, Notice)>> {
        let Some(first) = self.first else { return Ok(Vec::new()) };
        let activity = self.children.into_iter().fold(own, Activity::min);
        // An exited PE may still be sending replies, which are its peers' activity and not its own.
        if activity != self.reported.0 && self.reported.0 != Activity::Exited {
            self.reported = (activity, Some(now));
            self.unsent.extend(self.parent().map(|pe| (pe, Notice::Subtree(activity))));
        }
        match (self.parent(), self.reported) {
            (None, (Activity::Exited, _)) => self.release(),
            (None, (Activity::Waiting, Some(since))) if now - since > STALL => {
                return Err(Error::AllWaiting(first));
            }
            _ => {}
        }
        Ok(std::mem::take(&mut self.unsent))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::{BTreeMap, VecDeque};

    /// PEs whose notices arrive in order between each pair, and otherwise at random.
    struct Job {
        pes: Vec<(Termination, Activity)>,
        wires: BTreeMap<(Pe, Pe), VecDeque<Notice>>,
        sent: usize,
        now: Instant,
    }

    impl Job {
        fn new(size: usize) -> Self {
            let pes =
                (0..size).map(|pe| (Termination::new(Pe(pe), size), Activity::Busy)).collect();
            Self { pes, wires: BTreeMap::new(), sent: 0, now: Instant::now() }
        }

        fn advance(&mut self, pe: usize) -> Result<()> {
            let (termination, activity) = &mut self.pes[pe];
            for (to, notice) in termination.advance(*activity, self.now)? {
                self.wires.entry((Pe(pe), to)).or_default().push_back(notice);
                self.sent += 1;
            }
            Ok(())
        }

        fn set(&mut self, pe: usize, activity: Activity) {
            if activity == Activity::Exited {
                self.pes[pe].0.exit();
            }
            self.pes[pe].1 = activity;
            self.advance(pe).unwrap();
        }

        fn deliver(&mut self, most: usize, random: &mut fastrand::Rng) {
            for _ in 0..most {
                self.wires.retain(|_, notices| !notices.is_empty());
                let Some(&(from, to)) = random.choice(self.wires.keys()) else { return };
                let notice = self.wires.get_mut(&(from, to)).unwrap().pop_front().unwrap();
                self.pes[to.0].0.hear(from, notice);
                self.advance(to.0).unwrap();
            }
        }
    }

    #[test]
    fn all_are_released_after_the_last_exit_and_none_before_at_four_notices_for_each_pe() {
        let mut random = fastrand::Rng::with_seed(12);
        for size in (2..40).chain([300]) {
            let (mut job, mut order) = (Job::new(size), (0..size).collect::<Vec<_>>());
            random.shuffle(&mut order);
            for pe in order {
                job.deliver(random.usize(..20), &mut random);
                assert!(job.pes.iter().all(|(pe, _)| !pe.is_released()));
                job.set(pe, Activity::Exited);
            }
            job.deliver(usize::MAX, &mut random);
            assert!(job.pes.iter().all(|(pe, _)| pe.is_released()));
            assert_eq!(job.sent, 4 * (size - 1));
        }
    }

    #[test]
    fn the_job_fails_only_once_all_that_are_left_have_waited_for_long() {
        let (mut job, mut random) = (Job::new(30), fastrand::Rng::with_seed(13));
        job.set(17, Activity::Exited);
        (0..29).filter(|&pe| pe != 17).for_each(|pe| job.set(pe, Activity::Waiting));
        for (last, fails) in [(Activity::Busy, false), (Activity::Waiting, true)] {
            job.set(29, last);
            job.deliver(usize::MAX, &mut random);
            job.now += 2 * STALL;
            assert_eq!(matches!(job.advance(0), Err(Error::AllWaiting(Pe(17)))), fails);
        }
    }
}
