//! Barriers and small collectives within a node, built from numbered entries in the members' sync
//! slots.
//!
//! A member writes only its own sync slots. In every round it publishes one entry there: a tag and
//! a few words.
//!
//! Invariants:
//! - A member that has published round `r` has finished reading all earlier rounds.
//! - `settled` is a round that every member is known to have published.
//! - Round `r` reuses the cell of round `r - RING_LEN`, and is published only if that older round
//!   is below `settled`.
//! - After publishing an entry that others read, a member notifies its event count before it blocks
//!   or returns. It does not notify at once, because the event count's fence would keep the
//!   member's reads from overlapping its write.
//!
//! An exchange advances `settled` to its first round. A broadcast or a `report` cannot advance it,
//! because some of their members wait for nobody.

use super::butterfly::{RADIX, levels, nearest, sources};
use super::counters;
use super::sync_slots::{RING_LEN, SyncSlots};
use super::tag::{Kind, Tag};
use crate::error::{Error, Result};
use crate::limits::MAX_PES;
use crate::pe::PeSet;
use crate::progress::waiter::{Awaited, Wait};
use crate::sync::atomic::Ordering::Relaxed;
use std::sync::OnceLock;

/// The number of rounds in a barrier of the largest possible team.
const LEVELS: u64 = levels(if cfg!(loom) { 4 } else { MAX_PES }) as u64;
const _: () = assert!(RING_LEN > 2 * LEVELS);

/// One member's private round counters for one team. Only one thread at a time makes collective
/// calls on a team, so relaxed accesses are enough.
#[derive(Default)]
pub struct RoundCounters {
    published: std::sync::atomic::AtomicU64,
    settled: std::sync::atomic::AtomicU64,
    /// The ranks that this member reads at each level above the first, once it knows the members' NUMA domains.
    sources: OnceLock<Box<[[usize; RADIX]]>>,
}

/// One member's view of a team. It is a trait so that the loom models can supply their own.
pub trait Member {
    /// The team's PEs.
    fn pe_set(&self) -> &PeSet;
    /// This member's rank.
    fn rank(&self) -> usize;
    /// The sync slots of member `rank`.
    fn sync_slots(&self, rank: usize) -> &SyncSlots;
    /// The NUMA domain of member `rank`, or `None` if that member has not joined the job yet.
    fn numa_domain(&self, _rank: usize) -> Option<usize> {
        Some(0)
    }
    /// This member's round counters.
    fn progress(&self) -> &RoundCounters;
    /// This PE's waiter.
    fn waiter(&self) -> &impl Wait;
}

/// Prefetches the cell of this member's next entry. A waiting peer is polling that cache line, and
/// taking it back is slow. Calling this early overlaps that delay with the work that precedes
/// publishing.
#[inline(always)]
pub fn prepare(member: &impl Member) {
    member.sync_slots(member.rank()).cell(member.progress().published.load(Relaxed) + 1).prepare();
}

/// Touches the sync slots that this member will read, so that its first pass through the ring takes
/// no page faults.
pub fn warm_up(member: &impl Member) {
    let (size, rank) = (member.pe_set().size(), member.rank());
    (0..levels(size))
        .flat_map(|level| sources(size, rank, level))
        .for_each(|source| member.sync_slots(source).touch());
}

/// Returns once every member has entered.
#[inline(never)]
pub fn barrier(member: &impl Member, tag: Tag) -> Result<()> {
    exchange(member, tag, &mut [], 0, |_, _| {}, |_| {})
}

/// A barrier that also combines the first `words` words of every member's `value`, in rank order,
/// and leaves the total in `value`. `fold` combines its right argument into its left. For scans,
/// `earlier` is called with partial totals that together cover all lower ranks, starting with the
/// ranks nearest to this member's.
#[inline(always)]
pub fn exchange<const N: usize>(
    member: &impl Member,
    tag: Tag,
    value: &mut [u64; N],
    words: usize,
    mut fold: impl FnMut(&mut [u64; N], &[u64; N]),
    mut earlier: impl FnMut(&[u64; N]),
) -> Result<()> {
    let (size, rank) = (member.pe_set().size(), member.rank());
    let first = member.progress().published.load(Relaxed) + 1;
    for level in 0..levels(size) {
        let tag = tag.at_step(level);
        let round = publish_entry(member, tag, &value[..words])?;
        let own = *value;
        for (index, source) in sources(size, rank, level).enumerate() {
            let mut part = own;
            if source != rank {
                let source =
                    if level == 0 { source } else { near_source(member, level, index, source) };
                read(member, source, round, tag, &mut part[..words])?;
            } else if index > 0 {
                earlier(value);
            }
            if index == 0 { *value = part } else { fold(value, &part) }
        }
        member.waiter().notify_own();
    }
    member.progress().settled.store(first, Relaxed);
    Ok(())
}

/// The member to read in place of `source`, which is at `index` among the sources of a level above the first.
#[inline(never)]
fn near_source(member: &impl Member, level: usize, index: usize, source: usize) -> usize {
    let (size, rank, known) = (member.pe_set().size(), member.rank(), &member.progress().sources);
    let choose = || {
        let domains = (0..size).map(|rank| member.numa_domain(rank)).collect::<Option<Vec<_>>>()?;
        let of_level = |level| {
            let mut near = sources(size, rank, level).map(|s| nearest(&domains, rank, level, s));
            std::array::from_fn(|_| near.next().unwrap_or(rank))
        };
        Some(known.get_or_init(|| (1..levels(size)).map(of_level).collect()))
    };
    known.get().or_else(choose).map_or(source, |sources| sources[level - 1][index])
}

/// A barrier that also publishes each member's `words`. Returns the round whose cells hold them.
/// The peers' words stay readable until this member's next call.
pub fn publish(member: &impl Member, tag: Tag, words: &[u64]) -> Result<u64> {
    let round = member.progress().published.load(Relaxed) + 1;
    member.sync_slots(member.rank()).cell(round).write(words);
    barrier(member, tag).map(|()| round)
}

/// Gives every member the root's `words`. Members wait only for the root.
#[inline(always)]
pub fn broadcast(member: &impl Member, tag: Tag, root: usize, words: &mut [u64]) -> Result<()> {
    make_room(member, tag)?;
    if member.rank() == root {
        publish_entry(member, tag, words).map(|_| member.waiter().notify_own())
    } else {
        // This member publishes too, although only a peer that is in a different call will read the
        // entry.
        read(member, root, publish_entry(member, tag, &[])?, tag, words).map(|()| prepare(member))
    }
}

/// Returns on the root once every member has entered. The other members may return at once.
pub fn report(member: &impl Member, tag: Tag, root: usize) -> Result<()> {
    let size = member.pe_set().size();
    if levels(size) > 1 {
        return barrier(member, tag);
    }
    make_room(member, tag)?;
    let round = publish_entry(member, tag, &[])?;
    if member.rank() == root {
        (0..size).try_for_each(|source| read(member, source, round, tag, &mut []))
    } else {
        member.waiter().notify_own();
        Ok(())
    }
}

/// Comes before a round that does not advance `settled`. Runs a barrier first if that round would
/// leave too few free cells in the ring for one.
#[inline(always)]
fn make_room(member: &impl Member, tag: Tag) -> Result<()> {
    let RoundCounters { published, settled, .. } = member.progress();
    if published.load(Relaxed) + 1 + LEVELS >= settled.load(Relaxed) + RING_LEN {
        barrier(member, tag)?;
    }
    Ok(())
}

/// Returns once no member will read this member's sync slots again.
pub fn leave(member: &impl Member) -> Result<()> {
    barrier(member, Kind::Destroy.into())?;
    // That barrier does not show that a peer has finished reading its last round. The counter
    // barrier that follows it does.
    let counter = |rank, k| &member.sync_slots(rank).exit_counters[k];
    counters::barrier(member.pe_set(), member.rank(), member.waiter(), counter)
}

/// Leaves the team without waiting. Members that make further calls on the team get an error.
pub fn retire(member: &impl Member) {
    member.sync_slots(member.rank()).retire();
    member.waiter().notify_own();
    (0..member.pe_set().size()).for_each(|rank| member.sync_slots(rank).mark_left());
}

#[inline(always)]
fn publish_entry(member: &impl Member, tag: Tag, words: &[u64]) -> Result<u64> {
    let sync_slots = member.sync_slots(member.rank());
    if sync_slots.is_closed() {
        return Err(Error::TeamBroken(member.pe_set().pe(member.rank())));
    }
    let round = member.progress().published.load(Relaxed) + 1;
    sync_slots.publish(round, tag, words);
    member.progress().published.store(round, Relaxed);
    Ok(round)
}

#[inline(always)]
fn read(
    member: &impl Member,
    source: usize,
    round: u64,
    tag: Tag,
    words: &mut [u64],
) -> Result<()> {
    let cell = member.sync_slots(source).cell(round);
    if !member.waiter().soon(|| cell.holds(round)) || cell.tag() != tag {
        await_entry(member, source, round, tag)?;
    }
    cell.read(words);
    Ok(())
}

#[inline(never)]
fn await_entry(member: &impl Member, source: usize, round: u64, tag: Tag) -> Result<()> {
    let sync_slots = member.sync_slots(source);
    let peer = member.pe_set().pe(source);
    let cell = sync_slots.cell(round);
    member.waiter().notify_own();
    member
        .waiter()
        .eventually(Awaited::Peer(peer), &mut || cell.holds(round) || sync_slots.is_closed())?;
    if cell.holds(round) && cell.tag() == tag {
        return Ok(());
    }
    member.sync_slots(member.rank()).close_broken();
    member.waiter().notify_own();
    Err(sync_slots.disagreement(peer, round, tag))
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::kernel::hash::digest;
    use std::collections::BTreeSet;
    use std::sync::Mutex;

    type DomainOf = fn(usize) -> usize;

    /// A member that is a thread, and notes whose sync slots it has used.
    struct Thread<'a> {
        rank: usize,
        pe_set: PeSet,
        slots: &'a [SyncSlots],
        domain_of: DomainOf,
        progress: RoundCounters,
        /// The round and the owner of each entry of another domain that it has read.
        fetched: Mutex<BTreeSet<(u64, usize)>>,
    }

    impl Wait for Thread<'_> {
        fn soon(&self, mut ready: impl FnMut() -> bool) -> bool {
            ready()
        }

        fn eventually(&self, _: Awaited, ready: &mut dyn FnMut() -> bool) -> Result<()> {
            while !ready() {
                std::thread::sleep(std::time::Duration::from_millis(1));
            }
            Ok(())
        }

        fn notify_own(&self) {}

        fn notify_turn(&self, _: u32) {}
    }

    impl Member for Thread<'_> {
        fn pe_set(&self) -> &PeSet {
            &self.pe_set
        }

        fn rank(&self) -> usize {
            self.rank
        }

        fn sync_slots(&self, rank: usize) -> &SyncSlots {
            if self.numa_domain(rank) != self.numa_domain(self.rank) {
                self.fetched.lock().unwrap().insert((self.progress.published.load(Relaxed), rank));
            }
            &self.slots[rank]
        }

        fn numa_domain(&self, rank: usize) -> Option<usize> {
            Some((self.domain_of)(rank))
        }

        fn progress(&self) -> &RoundCounters {
            &self.progress
        }

        fn waiter(&self) -> &impl Wait {
            self
        }
    }

    /// Reduces with an operator that shows every bracket. Returns the total, and how many times an entry has entered
    /// another domain.
    fn reduce(size: usize, domain_of: DomainOf) -> (u64, usize) {
        // SAFETY: sync slots start as zeros.
        let slots = &*unsafe { Box::<[SyncSlots]>::new_zeroed_slice(size).assume_init() };
        let run = |rank| {
            let (progress, fetched) = Default::default();
            let (member, mut total) = (
                Thread {
                    rank,
                    pe_set: PeSet::world(slots.len()),
                    slots,
                    domain_of,
                    progress,
                    fetched,
                },
                [rank as u64],
            );
            let fold =
                |left: &mut [u64; 1], right: &[u64; 1]| *left = [digest((left[0], right[0]))];
            exchange(&member, Kind::Reduce.into(), &mut total, 1, fold, |_| {}).unwrap();
            (total[0], member.fetched.into_inner().unwrap())
        };
        let results: Vec<_> = std::thread::scope(|scope| {
            let threads: Vec<_> = (0..size).map(|rank| scope.spawn(move || run(rank))).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        });
        assert!(results.iter().all(|(total, _)| *total == results[0].0));
        let mut crossings = BTreeSet::new();
        for (rank, (_, fetched)) in results.iter().enumerate() {
            crossings.extend(fetched.iter().map(|entry| (entry, domain_of(rank))));
        }
        (results[0].0, crossings.len())
    }

    #[test]
    fn a_total_enters_each_numa_domain_once_and_has_the_same_bits_on_any_machine() {
        let machines: [(usize, DomainOf, usize); 5] = [
            (128, |rank| rank / 64, 2),
            (144, |rank| rank / 72, 10),
            (256, |rank| rank / 32, 56),
            (288, |rank| rank / 48, 53),
            // Neighbouring ranks are combined first, so only here does every PE's own value cross.
            (128, |rank| rank % 2, 128),
        ];
        for (size, domain_of, crossings) in machines {
            assert_eq!(reduce(size, domain_of), (reduce(size, |_| 0).0, crossings), "{size} PEs");
        }
    }
}
