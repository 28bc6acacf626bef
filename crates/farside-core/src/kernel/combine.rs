//! The kernel of a large reduction or scan: one slice of the array, for all members at once.

use super::bytes::{Bytes, Read, Scratch, Write};
use super::reduce::{Fold, ReduceKind};

/// Small enough that a tile and its operands stay in the first-level cache.
const TILE: usize = 4096;

/// Folds the `source` ranges of all `members` in order, and writes each member's result to its
/// `dest`. All ranges are equally long, and a member's `dest` may be its `source`. `own` is the
/// calling member, whose memory is the fastest to reach.
pub fn combine<'a>(
    members: usize,
    own: usize,
    dest: impl Fn(usize) -> Bytes<'a, Write>,
    source: impl Fn(usize) -> Bytes<'a, Read>,
    fold: &dyn Fold,
    kind: ReduceKind,
) {
    let (total_len, element) = (source(own).len(), fold.element_size());
    // A fold skips a partial element, which would leave bytes of a scratch tile unwritten.
    assert!(total_len.is_multiple_of(element));
    let tile = (TILE / element).max(1) * element;
    // The caller's own `dest` can hold a reduction's running total, unless that would overwrite its
    // `source` before the fold has read it. The first fold reads members 0 and 1.
    let can_fold_in_dest = own < 2 || dest(own).start() != source(own).start();
    // Scratch tiles go on the heap, since two would not fit the smallest stack that a thread can
    // have.
    let tiles = match kind {
        ReduceKind::All if !can_fold_in_dest => 1,
        ReduceKind::Exclusive => 2,
        _ => 0,
    };
    // SAFETY: below, each scratch tile is the output of a copy or a fold before it is an input.
    let mut scratch = (tiles > 0).then(|| unsafe { Scratch::new(tiles * tile.min(total_len)) });
    let scratch = scratch.as_mut().map(Scratch::bytes);

    for offset in (0..total_len).step_by(tile) {
        let len = tile.min(total_len - offset);
        let scratch_tile =
            |index: usize| scratch.expect("this case has tiles").part(index * len, len);
        let from = |member| source(member).part(offset, len);
        let to = |member| dest(member).part(offset, len);
        match kind {
            ReduceKind::All => {
                let out = if can_fold_in_dest { to(own) } else { scratch_tile(0) };
                let result = (1..members).fold(from(0), |left, member| {
                    fold.fold(out, left, from(member));
                    out.readable()
                });
                let others = (own..members).chain(0..own).map(to);
                others
                    .filter(|to| to.start() != result.start())
                    .for_each(|to| to.copy_from(result));
            }
            ReduceKind::Inclusive => {
                to(0).copy_from(from(0));
                (1..members).for_each(|m| fold.fold(to(m), to(m - 1).readable(), from(m)));
            }
            ReduceKind::Exclusive => {
                let (total, saved) = (scratch_tile(0), scratch_tile(1));
                total.copy_from(from(0));
                to(0).zero();
                for member in 1..members {
                    saved.copy_from(from(member));
                    to(member).copy_from(total);
                    fold.fold(total, total.readable(), saved.readable());
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernel::reduce::Elementwise;

    #[test]
    #[should_panic = "is_multiple_of"]
    fn a_partial_element_is_refused() {
        let mut bytes = [0u8; 12];
        let all = Bytes::of_mut(&mut bytes);
        // SAFETY: any bytes make a `u64`, which has no padding.
        let sum = unsafe { Elementwise::new(u64::wrapping_add) };
        combine(3, 2, |_| all, |_| all.readable(), &sum, ReduceKind::All);
    }
}
