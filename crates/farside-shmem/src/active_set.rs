//! The deprecated collectives on active sets.

use crate::call::Call;
use crate::collective::Buffers;
use crate::constants::SYNC_SIZE;
use crate::operator::ReduceOp;
use crate::state::IS_CONCURRENT;
use farside_core::api::collective::{ActiveSet, Group, SYNC_WORDS};
use farside_core::api::{self, Kind, Member, ReduceKind};
use std::sync::atomic::Ordering::Relaxed;

const _: () = assert!(SYNC_WORDS <= SYNC_SIZE as usize);

/// Runs `work` on the set of `size` PEs that begins at `start` and has a stride of 2^`log_stride`.
#[inline(never)]
fn on_set(call: Call, [start, log_stride, size]: [i32; 3], sync: *mut i64, work: &dyn Fn(Group)) {
    let engine = call.engine();
    let world = engine.world.pe_set();
    let stride = if (0..32).contains(&log_stride) { 1 << log_stride } else { 0 };
    let Some(members) = world.subset(start as isize, stride, size as isize) else {
        call.fail(format!(
            "PE_start {start}, logPE_stride {log_stride} and PE_size {size} do not fit in {} PEs",
            world.size()
        ))
    };
    // If the set is every PE, the world team is faster. But a team runs one collective at a time,
    // so it cannot be used if threads may run collectives on two `pSync` arrays at once.
    let is_world = members == *world && !IS_CONCURRENT.load(Relaxed);
    let set = call.must(ActiveSet::new(&engine.memory, &engine.world, members, sync.addr()));
    work(if is_world { Group::Team(&engine.world) } else { Group::Set(&set) });
}

pub fn sync(call: Call, start: i32, log_stride: i32, size: i32, sync: *mut i64) {
    on_set(call, [start, log_stride, size], sync, &|group| call.must(group.sync(Kind::Barrier)));
}

pub fn barrier(call: Call, start: i32, log_stride: i32, size: i32, words: *mut i64) {
    call.engine().world.complete_for_barrier();
    // A set of one PE sends no signal, so its sync has no memory fence to complete the stores.
    api::complete_writes();
    sync(call, start, log_stride, size, words);
}

macro_rules! data_collectives {
    ($($name:ident($($argument:ident: $type:ty),*) $($extra:literal)?;)*) => {$(
        pub fn $name<T>(
            call: Call,
            dest: *mut T,
            source: *const T,
            $($argument: $type,)*
            start: i32,
            log_stride: i32,
            size: i32,
            sync: *mut i64,
        ) {
            let buffers = Buffers::new(call, dest, source);
            on_set(call, [start, log_stride, size], sync, &|group| {
                buffers.$name(group, $($argument,)* $($extra)?)
            });
        }
    )*};
}

data_collectives! {
    broadcast(count: usize, root: i32) false;
    collect(count: usize);
    fcollect(count: usize);
    alltoall(count: usize);
    alltoalls(dst: isize, sst: isize, count: usize);
}

/// Operands are read straight from the peers, so the work array is not needed.
pub fn reduce<T, O: ReduceOp<T>>(
    call: Call,
    dest: *mut T,
    source: *const T,
    count: i32,
    start: i32,
    log_stride: i32,
    size: i32,
    _work: *mut T,
    sync: *mut i64,
) {
    let count = usize::try_from(count)
        .unwrap_or_else(|_| call.fail(format!("nreduce {count} is negative")));
    on_set(call, [start, log_stride, size], sync, &|group| {
        Buffers::new(call, dest, source).reduce(group, count, &O::kernel(), ReduceKind::All);
    });
}
