//! PE numbers, and strided sets of PEs, which describe teams and active sets.

use std::fmt;

/// A PE's number in the world team. Its number in any other team is a *rank*.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Pe(pub usize);

impl fmt::Display for Pe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PE {}", self.0)
    }
}

/// The PEs `start + rank * stride`, for each rank below `size`. All are distinct and in the job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PeSet {
    start: usize,
    stride: isize,
    size: usize,
}

impl PeSet {
    /// Every PE of a job of `size`, in order.
    pub const fn world(size: usize) -> Self {
        Self { start: 0, stride: 1, size }
    }

    /// The number of members.
    #[inline]
    pub fn size(&self) -> usize {
        self.size
    }

    /// The member of this rank, if there is one.
    #[inline]
    pub fn get(&self, rank: usize) -> Option<Pe> {
        (rank < self.size).then(|| Pe(self.start.wrapping_add_signed(rank as isize * self.stride)))
    }

    /// The member of a rank that is known to exist.
    #[inline]
    pub fn pe(&self, rank: usize) -> Pe {
        self.get(rank).expect("the rank is below the size")
    }

    /// The rank of `pe`, if it is a member.
    pub fn rank_of(&self, pe: Pe) -> Option<usize> {
        let distance = pe.0 as isize - self.start as isize;
        let rank = usize::try_from(distance / self.stride).ok()?;
        (distance % self.stride == 0 && rank < self.size).then_some(rank)
    }

    /// The members of ranks `start + i * stride` for `i` below `size`. `None` if that set is empty,
    /// repeats a rank, or includes a rank that does not exist.
    pub fn subset(&self, start: isize, stride: isize, size: isize) -> Option<Self> {
        let stride = if size == 1 { 1 } else { stride };
        if size < 1 || stride == 0 {
            return None;
        }
        self.get(start.checked_add(stride.checked_mul(size - 1)?)? as usize)?;
        let start = self.get(start as usize)?.0;
        Some(Self { start, stride: stride * self.stride, size: size as usize })
    }
}

/// Where a PE is in its job: its number, the run of PEs that share its node, and the job's size.
#[derive(Clone, Copy, Debug)]
pub struct Locality {
    me: u32,
    first: u32,
    len: u32,
    /// How many PEs the program reaches with plain loads and stores: `len`, or 0 if the job is
    /// inspected and every operation must go through a stream.
    direct: u32,
    size: u32,
}

impl Locality {
    /// A locality in which every PE number counts as on-node.
    pub const EVERYWHERE: Self =
        Self { me: 0, first: 0, len: u32::MAX, direct: u32::MAX, size: u32::MAX };

    /// The locality of `me`, which is in `node`, in a job of `size` PEs.
    pub fn new(me: Pe, node: std::ops::Range<usize>, size: usize) -> Self {
        Self {
            me: me.0 as u32,
            first: node.start as u32,
            len: node.len() as u32,
            direct: node.len() as u32,
            size: size as u32,
        }
    }

    /// The only PE of a job.
    pub fn alone() -> Self {
        Self::new(Pe(0), 0..1, 1)
    }

    /// This PE.
    #[inline(always)]
    pub fn me(self) -> Pe {
        Pe(self.me as usize)
    }

    /// All PEs.
    #[inline(always)]
    pub fn world(self) -> PeSet {
        PeSet::world(self.size as usize)
    }

    /// The PEs of the node.
    #[inline(always)]
    pub fn node(self) -> PeSet {
        PeSet { start: self.first as usize, stride: 1, size: self.len as usize }
    }

    /// This PE's index among the PEs of the node.
    #[inline(always)]
    pub fn index(self) -> usize {
        (self.me - self.first) as usize
    }

    /// The index of `pe` among the PEs of the node, or `None` if it is off-node.
    #[inline(always)]
    pub fn index_of(self, pe: Pe) -> Option<usize> {
        Some(pe.0.wrapping_sub(self.first as usize)).filter(|&index| index < self.len as usize)
    }

    /// Whether `pe` is on the node.
    #[inline(always)]
    pub fn has(self, pe: Pe) -> bool {
        self.index_of(pe).is_some()
    }

    /// Whether all the `members` are on the node.
    pub fn has_all(self, members: PeSet) -> bool {
        self.has(members.pe(0)) && self.has(members.pe(members.size() - 1))
    }

    /// Whether the job has no other node.
    pub fn is_single_node(self) -> bool {
        self.len == self.size
    }

    /// The same PE, with the whole job as its node.
    pub fn widened(self) -> Self {
        Self { first: 0, len: self.size, direct: self.size, ..self }
    }

    /// The same PE in an inspected job, where the program reaches no PE directly.
    pub fn inspected(self) -> Self {
        Self { direct: 0, ..self }
    }

    /// Whether the program's operations on `pe` are plain loads and stores.
    #[inline(always)]
    pub fn is_direct(self, pe: Pe) -> bool {
        pe.0.wrapping_sub(self.first as usize) < self.direct as usize
    }

    /// Like [`Self::index_of`], for a PE that is known to be on the node.
    #[inline(always)]
    pub fn index_on_node(self, pe: Pe) -> usize {
        pe.0.wrapping_sub(self.first as usize)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nested_subsets_match_lists() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let mut set = PeSet::world(random.usize(1..40));
            let mut list: Vec<Pe> = (0..set.size()).map(Pe).collect();
            for _ in 0..6 {
                let (start, stride, size) =
                    (random.isize(-1..20), random.isize(-4..5), random.isize(-1..8));
                let expected: Option<Vec<Pe>> = (0..size)
                    .map(|i| list.get((start + i * stride) as usize).copied())
                    .collect::<Option<_>>()
                    .filter(|_| size == 1 || (size > 1 && stride != 0));
                let subset = set.subset(start, stride, size);
                assert_eq!(subset.map(|s| (0..s.size()).map(|r| s.pe(r)).collect()), expected);
                if let (Some(subset), Some(expected)) = (subset, expected) {
                    (set, list) = (subset, expected);
                }
                for pe in (0..40).map(Pe) {
                    assert_eq!(set.rank_of(pe), list.iter().position(|&p| p == pe));
                }
            }
        }
    }
}
