//! The kernel of a large reduction or scan: one slice of the array, for all members at once.

use super::bytes::{Bytes, Read, Scratch, Write};
use super::reduce::{Fold, ReduceKind};

/// Small enough that a tile and its operands stay in the first-level cache.
const TILE: usize = 4096;

/// Folds the `source` of each of `members` in order, and writes the `dest` of each. All are equally
/// long, and a member's `dest` may be its `source`. `own` is the member whose memory is nearest.
pub fn combine<'a>(
    members: usize,
    own: usize,
    dest: impl Fn(usize) -> Bytes<'a, Write>,
    source: impl Fn(usize) -> Bytes<'a, Read>,
    fold: &dyn Fold,
    reach: ReduceKind,
) {
    let (whole, element) = (source(own).len(), fold.element_size());
    // A fold skips a partial element, which would leave bytes of a scratch tile unwritten.
    assert!(whole.is_multiple_of(element));
    let tile = (TILE / element).max(1) * element;
    // The nearest `dest` can hold a reduction's running total, unless it is an operand still to come.
    let is_free = own < 2 || dest(own).start() != source(own).start();
    // Two tiles would not fit the smallest stack of a thread.
    let tiles = match reach {
        ReduceKind::All if !is_free => 1,
        ReduceKind::Exclusive => 2,
        _ => 0,
    };
    // SAFETY: below, each scratch tile is the output of a copy or a fold before it is an input.
    let mut scratch = (tiles > 0).then(|| unsafe { Scratch::new(tiles * tile.min(whole)) });
    let scratch = scratch.as_mut().map(Scratch::bytes);

    for offset in (0..whole).step_by(tile) {
        let len = tile.min(whole - offset);
        let spare = |index: usize| scratch.expect("this case has tiles").part(index * len, len);
        let from = |member| source(member).part(offset, len);
        let to = |member| dest(member).part(offset, len);
        match reach {
            ReduceKind::All => {
                let out = if is_free { to(own) } else { spare(0) };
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
                let (total, saved) = (spare(0), spare(1));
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
