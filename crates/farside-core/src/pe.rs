//! PE numbers, and the strided sets of them that teams and active sets are.

use std::fmt;

/// A PE's number in the world team. Its number in any other team is a *rank*.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pe(pub usize);

impl fmt::Display for Pe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PE {}", self.0)
    }
}

/// The PEs `start + rank * stride`, for each rank below `size`. All are distinct and in the job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    start: usize,
    stride: isize,
    size: usize,
}

impl Shape {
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

    /// The members of ranks `start + i * stride` for `i` below `size`, unless that names no rank,
    /// a rank twice, or a rank that does not exist.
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nested_subsets_match_lists() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let mut shape = Shape::world(random.usize(1..40));
            let mut list: Vec<Pe> = (0..shape.size()).map(Pe).collect();
            for _ in 0..6 {
                let (start, stride, size) =
                    (random.isize(-1..20), random.isize(-4..5), random.isize(-1..8));
                let expected: Option<Vec<Pe>> = (0..size)
                    .map(|i| list.get((start + i * stride) as usize).copied())
                    .collect::<Option<_>>()
                    .filter(|_| size == 1 || (size > 1 && stride != 0));
                let subset = shape.subset(start, stride, size);
                assert_eq!(subset.map(|s| (0..s.size()).map(|r| s.pe(r)).collect()), expected);
                if let (Some(subset), Some(expected)) = (subset, expected) {
                    (shape, list) = (subset, expected);
                }
                for pe in (0..40).map(Pe) {
                    assert_eq!(shape.rank_of(pe), list.iter().position(|&p| p == pe));
                }
            }
        }
    }
}
