//! Carrying out a transfer on a target's memory, from this process.

use super::control::ControlBlock;
use super::stripes::Stripes;
use crate::error::{Fault, Result, cannot};
use crate::kernel::accumulate::{AccumulateKernel, AccumulateOp, Function, KernelLookup, Opcode};
use crate::kernel::bytes::{Bytes, Read, Write};
use crate::kernel::layout::{Mapped, Run, copy_run};
use crate::os::cross_memory::CrossMemory;

/// Pairs each run with its position in a packed buffer, where the runs follow each other from
/// offset 0 with no gaps.
fn packed(runs: &[Run]) -> impl Iterator<Item = (Run, Run)> {
    runs.iter().scan(0, |start, &run| {
        let packed_run = Run { start: *start, stride: run.block as isize, ..run };
        *start += run.size() as isize;
        Some((run, packed_run))
    })
}

/// How this process accesses a target's memory without the target's help.
#[derive(Clone, Copy)]
pub enum DirectAccess<'a> {
    Mapped(Mapped<'a, Write>),
    /// Every run that is passed with this variant must be in a window of that process.
    CrossMemory(CrossMemory),
}

impl DirectAccess<'_> {
    fn ranges(runs: &[Run]) -> impl Iterator<Item = (usize, usize)> {
        runs.iter().flat_map(|run| run.blocks()).map(|(start, len)| (start as usize, len))
    }

    fn gather(self, runs: &[Run], dest: Bytes<Write>) -> Result<()> {
        match self {
            Self::Mapped(memory) => packed(runs)
                .for_each(|(run, packed_run)| copy_run(Mapped(dest, 0), packed_run, memory, run)),
            Self::CrossMemory(process) => process
                .read(Self::ranges(runs), dest)
                .map_err(cannot("read the target's memory"))?,
        }
        Ok(())
    }

    fn scatter(self, runs: &[Run], source: Bytes<Read>) -> Result<()> {
        match self {
            Self::Mapped(memory) => packed(runs)
                .for_each(|(run, packed_run)| copy_run(memory, run, Mapped(source, 0), packed_run)),
            // SAFETY: the target allows the window's ranks to write this memory.
            Self::CrossMemory(process) => unsafe { process.write(Self::ranges(runs), source) }
                .map_err(cannot("write the target's memory"))?,
        }
        Ok(())
    }

    /// Applies `opcode` to `runs`, which cover `len` bytes in all. They are addresses in the target's
    /// process. `data` is the operand, and `reply` receives the previous contents.
    pub fn apply(
        self,
        (control, kernels): (ControlBlock, KernelLookup),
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
        let stripes = Stripes::of_runs(runs);
        let has_whole_elements = |run: &Run| run.block.is_multiple_of(opcode.element());
        match (kernel_of(kernels, operator)?, self, operator.function) {
            (None, _, Function::Keep) => control.with_spinlocks(stripes, fetch),
            (None, _, Function::Replace) if reply.is_none() => {
                control.with_spinlocks(stripes, || self.scatter(runs, data))
            }
            (Some(kernel), Self::Mapped(memory), _)
                if reply.is_none() && runs.iter().all(has_whole_elements) =>
            {
                let blocks = packed(runs)
                    .flat_map(|(run, packed_run)| run.blocks().zip(packed_run.blocks()));
                control.with_spinlocks(stripes, || {
                    for ((start, len), (skip, _)) in blocks {
                        let block = memory.part(start, len);
                        kernel.fold(block, block.readable(), data.part(skip as usize, len));
                    }
                });
                Ok(())
            }
            // Some programs pass one buffer as both the operand and the result, so the reply is
            // written last.
            (kernel, _, function) => {
                let mut scratch = Box::new_uninit_slice(2 * len);
                // SAFETY: `gather` fills `old`, and the fold fills `new`, before either is read.
                let scratch = unsafe { Bytes::of_uninit(&mut scratch) };
                let (old, new) = (scratch.part(0, len), scratch.part(len, len));
                control.with_spinlocks(stripes, || {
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
                if let Some(reply) = reply {
                    reply.copy_from(old);
                }
                Ok(())
            }
        }
    }
}

/// The kernel of an operator that computes, or `None` for an operator that only moves or compares
/// bytes. Fails if the function does not apply to the element type.
#[inline]
pub fn kernel_of(
    kernels: KernelLookup,
    operator: AccumulateOp,
) -> Result<Option<AccumulateKernel>> {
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
