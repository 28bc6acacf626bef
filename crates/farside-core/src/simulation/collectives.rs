//! Collectives between nodes: their results on every fabric, and mismatched calls.

use super::{Job, Process, contents, seeds};
use crate::collective::{self, Group};
use crate::kernel::bytes::{Bytes, Write};
use crate::kernel::reduce::{Elementwise, ReduceKind};
use crate::memory::symmetric::Span;
use crate::schedule::CollectiveOp;
use crate::schedule::model::calls;
use crate::team::tag::Kind;

impl Process {
    /// Makes a blocking call on the world, and checks its result. The blocks are long enough for it.
    pub(super) fn call(&self, call: CollectiveOp, [dest, source]: [Span<Write>; 2]) {
        let (group, me, size) = (Group::Team(&self.engine.world), self.me, self.size);
        let byte = |rank: usize, at: usize| (at % 251 + rank) as u8;
        let sum = |ranks: usize, at| {
            (ranks * usize::from(byte(0, at)) + ranks * ranks.saturating_sub(1) / 2) as u8
        };
        let fill = |len: usize| {
            source
                .part(0, len)
                .local()
                .copy_from(Bytes::of(&(0..len).map(|at| byte(me, at)).collect::<Vec<_>>()));
            source.part(0, len).readable()
        };
        let expected: Vec<_> = match call {
            CollectiveOp::Sync => return self.barrier(),
            CollectiveOp::Broadcast { len, root } => {
                collective::broadcast(group, Some(dest.part(0, len)), fill(len), root as isize)
                    .unwrap();
                (0..len).map(|at| byte(root, at)).collect()
            }
            CollectiveOp::Reduce { len, kind, .. } => {
                // SAFETY: every bit pattern is a byte.
                let add = &unsafe { Elementwise::new(u8::wrapping_add) };
                collective::reduce(group, dest.part(0, len), fill(len), add, kind).unwrap();
                (0..len)
                    .map(|at| sum(if kind == ReduceKind::All { size } else { me + 1 }, at))
                    .collect()
            }
            CollectiveOp::Fcollect { len } | CollectiveOp::Collect { len } => {
                match call {
                    CollectiveOp::Fcollect { .. } => {
                        collective::fcollect(group, dest.part(0, size * len), fill(len).local())
                            .unwrap()
                    }
                    _ => assert_eq!(
                        collective::collect(group, dest, fill(len).local()).unwrap(),
                        size * len
                    ),
                }
                (0..size * len).map(|at| byte(at / len, at % len)).collect()
            }
            CollectiveOp::Alltoall { len } => {
                collective::alltoall(group, dest.part(0, size * len), fill(size * len).local())
                    .unwrap();
                (0..size * len).map(|at| byte(at / len, me * len + at % len)).collect()
            }
        };
        assert!(contents(dest.part(0, expected.len()).local()) == expected, "{call:?} on PE {me}");
    }
}

#[test]
fn short_and_long_calls_are_right_on_every_fabric() {
    for seed in seeds(10) {
        let (nodes, pes_per_node) = ([2, 3, 4, 7][seed as usize % 4], 1 + seed as usize % 3);
        Job { pes_per_node, ..Job::new(seed, nodes) }.run(|process| {
            let blocks = [(); 2].map(|()| process.allocate(1 << 20));
            for len in [8, 4 << 10, 100 << 10, 800 << 10] {
                calls(len, process.size)
                    .into_iter()
                    .for_each(|(_, call)| process.call(call, blocks));
            }
        });
    }
}

#[test]
fn a_reduction_of_several_segments_is_right() {
    const LEN: usize = 17 << 20;
    Job::new(2, 2).run(|process| {
        let blocks = [(); 2].map(|()| process.allocate(LEN));
        for kind in [ReduceKind::All, ReduceKind::Inclusive] {
            process.call(CollectiveOp::Reduce { len: LEN, element: 1, kind }, blocks);
        }
    });
}

#[test]
fn members_that_make_different_calls_get_an_error() {
    for seed in seeds(10) {
        let errors = std::sync::Mutex::new(Vec::new());
        Job { finalizes: false, ..Job::new(seed, 5) }.try_run(|process| {
            let kind = if process.me == 3 { Kind::Split } else { Kind::Barrier };
            let outcome = process.engine.world.sync(kind);
            errors.lock().unwrap().extend(outcome.err());
        });
        let errors = errors.into_inner().unwrap();
        assert!(
            errors.iter().any(|error| matches!(error, crate::error::Error::OutOfStep { .. })),
            "{errors:?}"
        );
    }
}
