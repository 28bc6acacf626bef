//! The steps for waits, transfers, signals, local reductions, fences and quiets.

use super::edit::{add, local, require_non_null};
use crate::call::{Call, bytes_of};
use crate::handle::PlanHandle;
use crate::operator::ReduceOp;
use crate::signal;
use farside_core::api::{Blocks, Step, Target, aligned};

pub fn wait(call: Call, plan: PlanHandle, word: *const u64, threshold: u64, stride: u64) -> i32 {
    add(call, plan, &|_| {
        aligned("sig_addr", word.addr(), 8)?;
        let signal = call.engine().indirect.watched("sig_addr", word.addr(), 8)?;
        Ok(Step::Wait { signal, threshold, stride })
    })
}

pub unsafe fn put<T>(
    call: Call,
    plan: PlanHandle,
    dest: *mut T,
    source: *const T,
    count: usize,
    pe: i32,
) -> i32 {
    let len = bytes_of::<T>(count);
    add(call, plan, &|check| {
        // SAFETY: the C contract.
        let from = Target::local(unsafe { local("source", source.cast(), len) }?);
        Ok(Step::Copy { to: check.remote("dest", dest.addr(), len, pe)?, from })
    })
}

pub unsafe fn get<T>(
    call: Call,
    plan: PlanHandle,
    dest: *mut T,
    source: *const T,
    count: usize,
    pe: i32,
) -> i32 {
    let len = bytes_of::<T>(count);
    add(call, plan, &|check| {
        // SAFETY: the C contract.
        let to = Target::local(unsafe { local("dest", dest.cast(), len) }?);
        Ok(Step::Copy { to, from: check.remote("source", source.addr(), len, pe)? })
    })
}

pub unsafe fn put_signal<T>(
    call: Call,
    plan: PlanHandle,
    dest: *mut T,
    source: *const T,
    count: usize,
    word: *mut u64,
    value: u64,
    operator: i32,
    pe: i32,
) -> i32 {
    let len = bytes_of::<T>(count);
    add(call, plan, &|check| {
        Ok(Step::PutSignal {
            to: check.remote("dest", dest.addr(), len, pe)?,
            // SAFETY: the C contract.
            from: Target::local(unsafe { local("source", source.cast(), len) }?),
            word: check.word("sig_addr", word.addr(), 8, pe)?,
            signal: signal::signal(operator, value)?,
        })
    })
}

pub fn signal(
    call: Call,
    plan: PlanHandle,
    word: *mut u64,
    value: u64,
    operator: i32,
    pe: i32,
) -> i32 {
    add(call, plan, &|check| {
        let signal = signal::signal(operator, value)?;
        Ok(Step::Signal { word: check.word("sig_addr", word.addr(), 8, pe)?, signal })
    })
}

pub unsafe fn blocked<T, const IS_PUT: bool>(
    call: Call,
    plan: PlanHandle,
    dest: *mut T,
    source: *const T,
    dst: isize,
    sst: isize,
    block: usize,
    count: usize,
    pe: i32,
) -> i32 {
    add(call, plan, &|check| {
        let to_blocks = Blocks::new(count, block, dst, size_of::<T>())?;
        let blocks = Blocks::new(count, block, sst, size_of::<T>())?;
        // Check for null now. With a negative stride, the next lines move the pointer down to the
        // lowest byte, which would hide a null.
        if IS_PUT {
            require_non_null("source", source.cast(), blocks.extent())?
        } else {
            require_non_null("dest", dest.cast(), to_blocks.extent())?
        }
        let dest = dest.cast::<u8>().wrapping_sub(to_blocks.lead());
        let source = source.cast::<u8>().wrapping_sub(blocks.lead());
        let (to, from) = if IS_PUT {
            // SAFETY: the C contract covers the blocks, and the kernel touches nothing between
            // them.
            let from = Target::local(unsafe { local("source", source, blocks.extent()) }?);
            (check.remote("dest", dest.addr(), to_blocks.extent(), pe)?, from)
        } else {
            // SAFETY: as above.
            let to = Target::local(unsafe { local("dest", dest, to_blocks.extent()) }?);
            (to, check.remote("source", source.addr(), blocks.extent(), pe)?)
        };
        Ok(Step::Strided { to, to_blocks, from, blocks })
    })
}

pub unsafe fn strided<T, const IS_PUT: bool>(
    call: Call,
    plan: PlanHandle,
    dest: *mut T,
    source: *const T,
    dst: isize,
    sst: isize,
    count: usize,
    pe: i32,
) -> i32 {
    // SAFETY: the C contract.
    unsafe { blocked::<T, IS_PUT>(call, plan, dest, source, dst, sst, 1, count, pe) }
}

pub unsafe fn fold<T, O: ReduceOp<T>>(
    call: Call,
    plan: PlanHandle,
    dest: *mut T,
    source: *const T,
    count: usize,
) -> i32 {
    let len = bytes_of::<T>(count);
    add(call, plan, &|_| {
        // SAFETY: the C contract.
        let (dest, source) =
            unsafe { (local("dest", dest.cast(), len)?, local("source", source.cast(), len)?) };
        Ok(Step::Fold { dest, source, operator: O::boxed() })
    })
}

pub fn fence(call: Call, plan: PlanHandle) -> i32 {
    add(call, plan, &|_| Ok(Step::Fence))
}

pub fn quiet(call: Call, plan: PlanHandle) -> i32 {
    add(call, plan, &|_| Ok(Step::Quiet))
}
