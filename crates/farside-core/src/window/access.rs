//! Carrying out a transfer on a target's memory, from this process.

use super::control::Control;
use crate::error::{Fault, Result, cannot};
use crate::kernel::accumulate::{AccumulateOp, Function, Kernel, Kernels, Opcode};
use crate::kernel::bytes::{Bytes, Read, Write};
use crate::kernel::layout::{Mapped, Run, copy_run};
use crate::os::cross_memory::CrossMemory;

/// Each run, and one like it with no gaps, which follow each other from 0 on.
fn packed(runs: &[Run]) -> impl Iterator<Item = (Run, Run)> {
    runs.iter().scan(0, |start, &run| {
        let twin = Run { start: *start, stride: run.block as isize, ..run };
        *start += run.size() as isize;
        Some((run, twin))
    })
}

/// How this process reaches a target's memory.
#[derive(Clone, Copy)]
pub enum DirectAccess<'a> {
    Mapped(Mapped<'a, Write>),
    /// The runs that it is given are in a window of that process.
    CrossMemory(CrossMemory),
}

impl DirectAccess<'_> {
    fn ranges(runs: &[Run]) -> impl Iterator<Item = (usize, usize)> {
        runs.iter().flat_map(|run| run.blocks()).map(|(start, len)| (start as usize, len))
    }

    fn gather(self, runs: &[Run], dest: Bytes<Write>) -> Result<()> {
        match self {
            Self::Mapped(memory) => {
                packed(runs).for_each(|(run, twin)| copy_run(Mapped(dest, 0), twin, memory, run))
            }
            Self::CrossMemory(process) => process
                .read(Self::ranges(runs), dest)
                .map_err(cannot("read the target's memory"))?,
        }
        Ok(())
    }

    fn scatter(self, runs: &[Run], source: Bytes<Read>) -> Result<()> {
        match self {
            Self::Mapped(memory) => {
                packed(runs).for_each(|(run, twin)| copy_run(memory, run, Mapped(source, 0), twin))
            }
            // SAFETY: a window's memory is offered to its ranks.
            Self::CrossMemory(process) => unsafe { process.write(Self::ranges(runs), source) }
                .map_err(cannot("write the target's memory"))?,
        }
        Ok(())
    }

    /// Does `opcode` on `runs`, of `len` bytes in all. `data` is its operand, and `reply` gets what was there.
    pub fn apply(
        self,
        (control, kernels): (Control, Kernels),
        opcode: Opcode,
        (runs, len): (&[Run], usize),
        data: Bytes<Read>,
        reply: Option<Bytes<Write>>,
    ) -> Result<()> {
        let fetch = || reply.map_or(Ok(()), |reply| self.gather(runs, reply));
        let operator = match opcode {
            Opcode::Put => return self.scatter(runs, data),
            Opcode::Get => return fetch(),
            Opcode::Accumulate(operator) => operator,
        };
        let is_whole = |run: &Run| run.block.is_multiple_of(opcode.element());
        match (kernel_of(kernels, operator)?, self, operator.function) {
            (None, _, Function::Keep) => control.latched(fetch),
            (None, _, Function::Replace) if reply.is_none() => {
                control.latched(|| self.scatter(runs, data))
            }
            (Some(kernel), Self::Mapped(memory), _)
                if reply.is_none() && runs.iter().all(is_whole) =>
            {
                let blocks = packed(runs).flat_map(|(run, twin)| run.blocks().zip(twin.blocks()));
                control.latched(|| {
                    for ((start, len), (skip, _)) in blocks {
                        let block = memory.part(start, len);
                        kernel.fold(block, block.readable(), data.part(skip as usize, len));
                    }
                });
                Ok(())
            }
            // Programs do give one buffer as both the operand and the reply, so that is written last.
            (kernel, _, function) => {
                let mut scratch = Box::new_uninit_slice(2 * len);
                // SAFETY: `gather` fills `old`, and the fold fills `new`, before either is read.
                let scratch = unsafe { Bytes::of_uninit(&mut scratch) };
                let (old, new) = (scratch.part(0, len), scratch.part(len, len));
                control.latched(|| {
                    self.gather(runs, old)?;
                    match kernel {
                        Some(kernel) => {
                            kernel.fold(new, old.readable(), data);
                            self.scatter(runs, new.readable())
                        }
                        None if function == Function::CompareSwap
                            && !old.equals(data.part(len, len)) =>
                        {
                            Ok(())
                        }
                        None => self.scatter(runs, data.part(0, len)),
                    }
                })?;
                reply.into_iter().for_each(|reply| reply.copy_from(old));
                Ok(())
            }
        }
    }
}

/// The kernel of an operator that computes, or `None` for one that only moves bytes.
#[inline]
pub fn kernel_of(kernels: Kernels, operator: AccumulateOp) -> Result<Option<Kernel>> {
    let AccumulateOp { element, function } = operator;
    match function {
        Function::Replace | Function::Keep | Function::CompareSwap => Ok(None),
        _ => kernels(operator).map(Some).ok_or_else(|| {
            Fault::Operator.of(format_args!(
                "{function:?} does not apply to {:?} elements of {} bytes",
                element.class, element.size
            ))
        }),
    }
}
