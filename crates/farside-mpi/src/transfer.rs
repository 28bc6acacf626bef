//! Puts, gets and accumulates.
//!
//! Each routine first tries a fast path, a plain copy or a short accumulate in place. That needs
//! the same dense datatype and the same count at the origin and the target.

use crate::abi::Handle;
use crate::datatype::{DATATYPES, Datatype};
use crate::element::{function_of, updating_function_of};
use crate::export::window_routines;
use crate::failure::{Failure, Result, failure};
use crate::host::host;
use crate::request;
use crate::win::Win;
use farside_core::api::stack::with_enough_stack;
use farside_core::api::window::{AccumulateOp, Buffer, Class, Function, Layout, Opcode, Transfer};
use farside_core::api::{Access, Bytes, Read, Write};
use std::ffi::c_int;

/// A null buffer is taken as `MPI_BOTTOM` if its datatype holds absolute addresses. No such address
/// is in the first page.
const LOWEST_ADDRESS: isize = 4096;

#[cold]
fn null_buffer() -> Failure {
    failure!(
        ERR_BUFFER,
        "a buffer is null, but its count is not 0 and its datatype has no absolute addresses"
    )
}

/// The arguments that describe a buffer at the origin: its address, count and datatype.
#[derive(Clone, Copy)]
pub struct OriginArgs(pub *const u8, pub i64, pub Handle);

/// The arguments that describe the target's buffer: its rank, displacement, count and datatype.
#[derive(Clone, Copy)]
pub struct TargetArgs(pub c_int, pub isize, pub i64, pub Handle);

// Every unsafe function below has the contract of the MPI routines: the buffers and datatypes are
// valid, and are as the program describes them.

impl OriginArgs {
    /// This buffer's bytes and datatype, if it is contiguous and `target_args` has the same count
    /// and datatype.
    #[inline(always)]
    unsafe fn contiguous_match<'a, A: Access>(
        self,
        target_args: TargetArgs,
    ) -> Option<(Bytes<'a, A>, &'a Datatype)> {
        let Self(address, count, datatype) = self;
        if address.is_null() {
            return None;
        }
        // SAFETY: see above.
        unsafe {
            let known = DATATYPES.get_cached(datatype.masked()).filter(|_| {
                count == target_args.2 && datatype.masked() == target_args.3.masked()
            })?;
            let len = known.dense.checked_mul(count as usize).filter(|&len| len > 0)?;
            Some((Bytes::new(address, len), known))
        }
    }

    /// This buffer, its datatype, and whether it is empty.
    #[inline]
    unsafe fn buffer<'a, A: Access>(
        self,
        win: &Win,
    ) -> Result<(Buffer<'a, A>, &'a Datatype, bool)> {
        // SAFETY: see above.
        unsafe {
            let datatype = Datatype::of(self.2, &win.instance.comm_self)?;
            let layout = datatype.layout(self.1)?;
            let is_empty = layout.size() == 0;
            if self.0.is_null() && !is_empty && layout.hull().start < LOWEST_ADDRESS {
                return Err(null_buffer());
            }
            Ok((Buffer::new(self.0, layout), datatype, is_empty))
        }
    }
}

/// The general path for every put, get and accumulate. `function` is `Some` for an accumulate, and
/// `notify` is the index of a counter to increment at the target.
#[inline(never)]
pub unsafe fn transfer(
    win: &Win,
    function: Option<Function>,
    source: Option<OriginArgs>,
    result: Option<OriginArgs>,
    target_args: TargetArgs,
    notify: Option<c_int>,
) -> Result<()> {
    let TargetArgs(rank, displacement, count, datatype) = target_args;
    if rank == host().mpi.PROC_NULL {
        return Ok(());
    }
    // SAFETY: see above.
    unsafe {
        let source = source
            .filter(|_| function != Some(Function::Keep))
            .map(|source| source.buffer::<Read>(win))
            .transpose()?;
        let result = result.map(|result| result.buffer::<Write>(win)).transpose()?;
        let datatype = Datatype::of(datatype, &win.instance.comm_self)?;
        let target = datatype.layout(count)?;
        let opcode = match function {
            Some(function) if target.size() > 0 => {
                let sides = source
                    .iter()
                    .map(|side| (side.1, side.2))
                    .chain(result.iter().map(|side| (side.1, side.2)));
                let is_shared = |element: &_| {
                    sides
                        .into_iter()
                        .all(|(other, is_empty)| is_empty || other.element == Some(*element))
                };
                let element = datatype.element.filter(is_shared).ok_or_else(|| {
                    failure!(
                        ERR_TYPE,
                        "an accumulate's datatypes must all consist of one predefined type"
                    )
                })?;
                Opcode::Accumulate(AccumulateOp { element, function })
            }
            _ if source.is_some() => Opcode::Put,
            _ => Opcode::Get,
        };
        let (source, result) = (source.map(|side| side.0), result.map(|side| side.0));
        let transfer =
            Transfer { opcode, source, result, rank: rank as usize, displacement, target };
        let notify = notify.map(|index| index as usize);
        Ok(with_enough_stack(|| win.window.start_transfer(&transfer, notify))?)
    }
}

#[inline(always)]
pub unsafe fn put_directly(win: &Win, source: OriginArgs, target_args: TargetArgs) -> Option<()> {
    // SAFETY: see above.
    let (bytes, _) = unsafe { source.contiguous_match::<Read>(target_args) }?;
    win.window.direct(target_args.0 as usize, target_args.1, bytes.len())?.copy_from(bytes);
    Some(())
}

#[inline(always)]
pub unsafe fn get_directly(win: &Win, result: OriginArgs, target_args: TargetArgs) -> Option<()> {
    // SAFETY: see above.
    let (bytes, _) = unsafe { result.contiguous_match::<Write>(target_args) }?;
    bytes.copy_from(win.window.direct(target_args.0 as usize, target_args.1, bytes.len())?);
    Some(())
}

/// The fast path of an accumulate. `allows` says whether the calling routine accepts the datatype.
#[inline(always)]
unsafe fn accumulate_directly(
    win: &Win,
    op: Handle,
    source: OriginArgs,
    result: Option<OriginArgs>,
    target_args: TargetArgs,
    allows: impl FnOnce(&Datatype) -> bool,
) -> Option<()> {
    // SAFETY: see above.
    let ((bytes, datatype), result) = unsafe {
        (
            source.contiguous_match(target_args).filter(|(_, datatype)| allows(datatype))?,
            match result {
                Some(result) => Some(result.contiguous_match(target_args)?.0),
                None => None,
            },
        )
    };
    let kernel = match datatype.sum {
        Some((sum, kernel)) if op.masked() == sum => kernel,
        _ => win
            .window
            .kernel(AccumulateOp { element: datatype.element?, function: function_of(op).ok()? })?,
    };
    win.window.accumulate_directly((target_args.0 as usize, target_args.1), kernel, bytes, result)
}

unsafe fn fetch_and_op(
    win: &Win,
    op: Handle,
    [source, result]: [OriginArgs; 2],
    target_args: TargetArgs,
) -> Result<()> {
    // SAFETY: see above.
    unsafe {
        if target_args.0 != host().mpi.PROC_NULL
            && !Datatype::of(target_args.3, &win.instance.comm_self)?.is_predefined
        {
            return Err(failure!(ERR_TYPE, "a fetch-and-op takes a predefined datatype"));
        }
        transfer(win, Some(function_of(op)?), Some(source), Some(result), target_args, None)
    }
}

unsafe fn compare_and_swap(
    win: &Win,
    [new, expected, result]: [*const u8; 3],
    TargetArgs(rank, displacement, _, datatype): TargetArgs,
) -> Result<()> {
    const WIDEST: usize = 16;
    if rank == host().mpi.PROC_NULL {
        return Ok(());
    }
    // SAFETY: see above. `operand` has been read once the transfer has started, or else by the flush.
    unsafe {
        let datatype = Datatype::of(datatype, &win.instance.comm_self)?;
        let element = datatype
            .element
            .filter(|element| matches!(element.class, Class::Signed | Class::Unsigned))
            .filter(|_| datatype.is_predefined && (1..=WIDEST).contains(&datatype.dense));
        let element = element.ok_or_else(|| {
            failure!(ERR_TYPE, "a compare-and-swap takes a predefined integer, logical or byte")
        })?;
        if [new, expected, result].iter().any(|buffer| buffer.is_null()) {
            return Err(null_buffer());
        }
        let (len, mut operand) = (datatype.dense, [0u8; 2 * WIDEST]);
        let operand = Bytes::of_mut(&mut operand[..2 * len]);
        operand.part(0, len).copy_from(Bytes::<Read>::new(new, len));
        operand.part(len, len).copy_from(Bytes::<Read>::new(expected, len));
        let transfer = Transfer {
            opcode: Opcode::Accumulate(AccumulateOp { element, function: Function::CompareSwap }),
            source: Some(Buffer::whole(operand.readable())),
            result: Some(Buffer::whole(Bytes::new(result, len))),
            rank: rank as usize,
            displacement,
            target: Layout::bytes(len),
        };
        let started = with_enough_stack(|| win.window.start_transfer(&transfer, None));
        let flushed = if win.window.is_inspected() {
            win.window.flush_local(Some(rank as usize))
        } else {
            Ok(())
        };
        Ok(started.and(flushed)?)
    }
}

/// Exports the transfer routines for one type of count, each with its request-based form.
macro_rules! with_counts {
    ($count:ty: $put:ident $rput:ident, $get:ident $rget:ident, $accumulate:ident $raccumulate:ident, $fetch:ident $rfetch:ident) => {
        with_request!($put $rput (from: *const u8, n: $count, ty: Handle, rank: c_int, at: isize, m: $count, target_type: Handle) |win, rank|
            put_directly(win, OriginArgs(from, n.into(), ty), TargetArgs(rank, at, m.into(), target_type)),
            transfer(win, None, Some(OriginArgs(from, n.into(), ty)), None, TargetArgs(rank, at, m.into(), target_type), None));
        with_request!($get $rget (to: *mut u8, n: $count, ty: Handle, rank: c_int, at: isize, m: $count, target_type: Handle) |win, rank|
            get_directly(win, OriginArgs(to, n.into(), ty), TargetArgs(rank, at, m.into(), target_type)),
            transfer(win, None, None, Some(OriginArgs(to, n.into(), ty)), TargetArgs(rank, at, m.into(), target_type), None));
        with_request!($accumulate $raccumulate (from: *const u8, n: $count, ty: Handle, rank: c_int, at: isize, m: $count, target_type: Handle, op: Handle) |win, rank|
            accumulate_directly(win, op, OriginArgs(from, n.into(), ty), None, TargetArgs(rank, at, m.into(), target_type), |_| true),
            transfer(win, Some(updating_function_of(op)?), Some(OriginArgs(from, n.into(), ty)), None, TargetArgs(rank, at, m.into(), target_type), None));
        with_request!($fetch $rfetch (from: *const u8, n: $count, ty: Handle, to: *mut u8, k: $count, old: Handle, rank: c_int, at: isize, m: $count, target_type: Handle, op: Handle) |win, rank|
            accumulate_directly(win, op, OriginArgs(from, n.into(), ty), Some(OriginArgs(to, k.into(), old)), TargetArgs(rank, at, m.into(), target_type), |_| true),
            transfer(win, Some(function_of(op)?), Some(OriginArgs(from, n.into(), ty)), Some(OriginArgs(to, k.into(), old)), TargetArgs(rank, at, m.into(), target_type), None));
    };
}

macro_rules! with_request {
    ($plain:ident $requested:ident ($($argument:ident: $type:ty),*) |$win:ident, $rank:ident| $fast_path:expr, $body:expr) => {
        window_routines! {
            $plain($($argument: $type,)* $win: Handle) [$fast_path] |$win| $body?;
            $requested($($argument: $type,)* $win: Handle, request: *mut Handle) |$win| {
                if $fast_path.is_none() { $body?; }
                request::start($win, $rank, request)?;
            };
        }
    };
}

with_counts!(c_int: MPI_Put MPI_Rput, MPI_Get MPI_Rget, MPI_Accumulate MPI_Raccumulate, MPI_Get_accumulate MPI_Rget_accumulate);
with_counts!(i64: MPI_Put_c MPI_Rput_c, MPI_Get_c MPI_Rget_c, MPI_Accumulate_c MPI_Raccumulate_c, MPI_Get_accumulate_c MPI_Rget_accumulate_c);

window_routines! {
    MPI_Fetch_and_op(from: *const u8, to: *mut u8, ty: Handle, rank: c_int, at: isize, op: Handle, win: Handle)
        [accumulate_directly(win, op, OriginArgs(from, 1, ty), Some(OriginArgs(to, 1, ty)), TargetArgs(rank, at, 1, ty), |datatype| datatype.is_predefined)]
        |win| fetch_and_op(win, op, [OriginArgs(from, 1, ty), OriginArgs(to, 1, ty)], TargetArgs(rank, at, 1, ty))?;
    MPI_Compare_and_swap(new: *const u8, expected: *const u8, to: *mut u8, ty: Handle, rank: c_int, at: isize, win: Handle) |win|
        compare_and_swap(win, [new, expected, to], TargetArgs(rank, at, 1, ty))?;
}
