//! The butterfly pattern: which peers a member reads when a team combines one value from each
//! member.
//!
//! At each level, ranks form blocks, and every member of a block holds the block's total. A member
//! reads one member of each sibling block, and so gets the total of a block `RADIX` times as wide.
//! All members of that block combine the same totals in the same order, so they get the same bits.
//!
//! Any member of a block will do as its source, so the NUMA domains decide which is read. A member reads a block in its
//! own domain if the block has a member there. Otherwise all members of the domain read the same source, so that the
//! block's total enters the domain as one cache line. The order of combining, and so the bits, do not depend on that.

/// The number of blocks that merge at one level. Reads from different PEs overlap, so a high radix
/// is cheap. It also means few levels, and so few context switches on an oversubscribed node.
pub const RADIX: usize = if cfg!(loom) { 2 } else { 8 };

/// The number of levels that a team of `size` needs. A team of one member has one level, in which
/// the member reads itself.
#[inline]
pub const fn levels(size: usize) -> usize {
    if size <= RADIX { 1 } else { (size - 1).ilog(RADIX) as usize + 1 }
}

/// The ranks that `rank` reads at `level`, in ascending order: one from each block that merges. For
/// its own block, that is `rank` itself.
#[inline]
pub fn sources(size: usize, rank: usize, level: usize) -> impl Iterator<Item = usize> {
    let shift = level as u32 * RADIX.ilog2();
    let width = 1 << shift;
    let first = (rank >> shift) / RADIX * RADIX;
    let blocks = first..(first + RADIX).min((size + width - 1) >> shift);
    blocks.map(move |block| {
        let start = block << shift;
        let offset = rank & (width - 1);
        // The last block may be short.
        if start + offset < size { start + offset } else { start + offset % (size - start) }
    })
}

/// The member that `rank` reads at `level` in place of `source`, given each member's NUMA domain.
pub fn nearest(domains: &[usize], rank: usize, level: usize, source: usize) -> usize {
    let width = RADIX.pow(level as u32);
    let block = source / width * width..(source / width * width + width).min(domains.len());
    let near = || block.clone().filter(|&member| domains[member] == domains[rank]);
    match near().count() {
        _ if domains[source] == domains[rank] => source,
        // Different domains read different members, so that each cache line has readers in only one.
        0 => block.start + domains[rank] % block.len(),
        count => near().nth(rank % count).unwrap_or(source),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_member_combines_every_rank_once_in_order_in_logarithmic_work() {
        for size in (1..=130).chain([511, 512, 513, 4096, 65_536]) {
            let mut totals: Vec<_> = (0..size).map(|rank| rank..rank + 1).collect();
            for level in 0..levels(size) {
                let total = |rank| {
                    assert!(sources(size, rank, level).count() <= RADIX);
                    assert!(sources(size, rank, level).any(|source| source == rank));
                    let parts = sources(size, rank, level).map(|source| totals[source].clone());
                    parts.reduce(|left, right| {
                        assert_eq!(left.end, right.start);
                        left.start..right.end
                    })
                };
                totals = (0..size).map(|rank| total(rank).unwrap()).collect();
            }
            assert!(totals.iter().all(|total| *total == (0..size)), "{size} PEs");
            assert!(RADIX.pow(levels(size) as u32 - 1) <= size);
        }
    }
}
