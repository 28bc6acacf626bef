//! What the ranks tell each other while they create a window.
//!
//! All ranks take part only in reductions of a few words. The ranks of one node also read each other's
//! descriptors, from a table that each has in the pool. So no rank hears of every other.

use crate::error::{Fault, Result};
use crate::kernel::bytes::{Bytes, Write};
use crate::memory::pool::{Pool, PoolOffset};
use crate::pe::{Locality, Pe};
use crate::team::Team;
use crate::team::rounds::Member;
use crate::team::tag::{Kind, Tag};
use std::sync::atomic::{AtomicU64, Ordering::*};

/// One rank's contribution to a reduction.
pub type Figures = [i64; 6];

/// Finds the PE of a rank. It does not communicate.
pub type PeOfRank = Box<dyn Fn(usize) -> Pe + Send + Sync>;

/// The ranks that create a window together.
pub struct Members<'a> {
    /// This PE's rank.
    pub rank: usize,
    /// The number of ranks.
    pub size: usize,
    /// The ranks on this PE's node, its own included.
    pub on_node: Vec<usize>,
    /// The window keeps this until it is freed.
    pub pe_of: PeOfRank,
    /// A collective reduction: it returns the greatest value of each figure over the ranks.
    pub max: Box<dyn Fn(Figures) -> Result<Figures> + 'a>,
}

/// What a rank tells the others of its node.
pub type Descriptor = [u64; 10];

/// The words in a row of a [`DescriptorTable`]: the id of a window or 0, and then a descriptor.
const ROW: usize = 1 + size_of::<Descriptor>() / 8;
/// The most windows that the threads of a PE may be creating at once.
const ROWS: usize = 512;

/// A PE's descriptors of the windows that it is creating. The table is at the same place in each PE's
/// part of the pool.
#[derive(Clone, Copy)]
pub struct DescriptorTable(PoolOffset, Bytes<'static, Write>);

impl DescriptorTable {
    /// It must be the PE's first block of the pool, which also makes it all zeros.
    pub fn new(pool: &Pool) -> Result<Self> {
        pool.allocate(8 * ROW * ROWS, 128).map(|(offset, bytes)| Self(offset, bytes))
    }

    fn rows(self) -> impl Iterator<Item = &'static [AtomicU64]> {
        self.1.words().chunks(ROW)
    }

    /// Fills a free row, and returns the word to clear once the peers have read the row.
    fn publish(self, id: u64, descriptor: Descriptor) -> Result<&'static AtomicU64> {
        // Pairs with the store that has cleared the row.
        let row = self.rows().find(|row| row[0].compare_exchange(0, id, Acquire, Relaxed).is_ok());
        let row = row.ok_or_else(|| {
            Fault::Argument.of(format_args!("{ROWS} other threads are creating windows"))
        })?;
        row[1..].iter().zip(descriptor).for_each(|(word, value)| word.store(value, Relaxed));
        Ok(&row[0])
    }

    /// The descriptor that the node's PE with this index has published, before a reduction that both took part in.
    fn read(self, pool: &Pool, index: usize, id: u64) -> Result<Descriptor> {
        let offset = pool.same_place(self.0, index);
        let table = Self(offset, pool.view(offset, self.1.len())?);
        let row = table.rows().find(|row| row[0].load(Relaxed) == id);
        let row = row.ok_or_else(|| Fault::Peer.of("a rank is creating another window"))?;
        Ok(std::array::from_fn(|index| row[1 + index].load(Relaxed)))
    }
}

impl<'a> Members<'a> {
    /// The members of a team.
    pub fn of_team(team: &'a Team) -> Self {
        let (pes, node) = (team.pe_set().clone(), team.runtime().locality().node());
        let max = |mine: Figures| {
            let fold = |a: [u64; _], b: [u64; _]| {
                std::array::from_fn(|index| (a[index] as i64).max(b[index] as i64) as u64)
            };
            let all = team.combine(Tag::new(Kind::Heap, 4), mine.map(i64::cast_unsigned), fold);
            all.map(|all| all.map(u64::cast_signed))
        };
        Self {
            rank: team.rank(),
            size: pes.size(),
            on_node: (0..node.size()).filter_map(|index| pes.rank_of(node.pe(index))).collect(),
            pe_of: Box::new(move |rank| pes.pe(rank)),
            max: Box::new(max),
        }
    }

    /// Reduces the figures, or fails on every rank if `mine` is an error on any.
    pub(super) fn agree<const N: usize>(&self, mine: Result<[i64; N]>) -> Result<[i64; N]> {
        let mut figures = Figures::default();
        match &mine {
            Ok(mine) => figures[1..=N].copy_from_slice(mine),
            Err(_) => figures[0] = (self.size - self.rank) as i64,
        }
        let all = (self.max)(figures)?;
        mine?;
        if all[0] == 0 {
            return Ok(std::array::from_fn(|index| all[1 + index]));
        }
        let rank = self.size - all[0] as usize;
        Err(Fault::Peer.of(format_args!("rank {rank} could not make its side of the window")))
    }

    /// Returns `mine`, or an error if that is one on any rank.
    fn all_succeed<T>(&self, mine: Result<T>) -> Result<T> {
        let mut value = None;
        self.agree(mine.map(|mine| value = Some(mine)).map(|()| []))?;
        Ok(value.expect("no rank has failed"))
    }

    /// Calls `consume` with the descriptors of the node's ranks for the window `id`, in the order of
    /// `on_node`. It is collective over all ranks, and either all succeed or all fail.
    pub(super) fn gather_on_node<T>(
        &self,
        (table, pool, locality): (DescriptorTable, &Pool, Locality),
        (id, mine): (u64, Result<Descriptor>),
        consume: impl FnOnce(Vec<Descriptor>) -> Result<T>,
    ) -> Result<T> {
        let published = mine.and_then(|mine| table.publish(id, mine));
        let row = published.as_ref().ok().copied();
        let read = |&rank: &usize| {
            let index = locality.index_of((self.pe_of)(rank)).expect("the rank is on this node");
            table.read(pool, index, id)
        };
        let outcome = self.all_succeed(published).and_then(|_| {
            self.all_succeed(self.on_node.iter().map(read).collect::<Result<_>>().and_then(consume))
        });
        if let Some(row) = row {
            row.store(0, Release);
        }
        outcome
    }
}
