//! Blocking collectives on teams, and the checks of buffers that all collectives share.

use crate::call::Call;
use crate::handle::TeamHandle;
use crate::operator::ReduceOp;
use farside_core::api::collective::{self, Group};
use farside_core::api::{
    self, Access, Blocks, Error, Fold, Kind, Read, ReduceKind, Result, Span, Write,
};

/// A collective's arrays. Of their element type, only the size is kept.
#[derive(Clone, Copy)]
pub struct Buffers {
    call: Call,
    dest: *const u8,
    source: *const u8,
    pub element: usize,
}

impl Buffers {
    #[inline(always)]
    pub fn new<T>(call: Call, dest: *mut T, source: *const T) -> Self {
        Self { call, dest: dest.cast(), source: source.cast(), element: size_of::<T>() }
    }

    #[inline(always)]
    pub fn try_span<A: Access>(&self, count: usize) -> Result<Span<'static, A>> {
        let (argument, address) =
            if A::WRITES { ("dest", self.dest) } else { ("source", self.source) };
        self.call.engine().memory.span(argument, address.addr(), count.saturating_mul(self.element))
    }

    #[inline(always)]
    fn span<A: Access>(&self, count: usize) -> Span<'static, A> {
        self.call.must(self.try_span(count))
    }

    /// The symmetric memory from `dest` onward, for a collect, whose total length is not yet known.
    pub fn room(&self) -> Result<Span<'static, Write>> {
        self.call.engine().memory.room("dest", self.dest.addr())
    }

    /// The spans of `dest` and `source` that hold `total` elements at strides `dst` and `sst`.
    pub fn strided(
        &self,
        total: usize,
        dst: isize,
        sst: isize,
    ) -> Result<(Span<'static, Write>, Span<'static, Read>)> {
        if dst < 1 || sst < 1 {
            return Err(Error::BadStrides { dst, sst });
        }
        let extent = |stride| Blocks::new(total, 1, stride, 1).map(|blocks| blocks.extent());
        Ok((self.try_span(extent(dst)?)?, self.try_span(extent(sst)?)?))
    }

    /// `fills_root` is whether the root's own `dest` is written.
    #[inline(never)]
    pub fn broadcast(&self, group: Group, count: usize, root: i32, fills_root: bool) {
        let dest = (fills_root || root as usize != group.rank()).then(|| self.span(count));
        self.call.must(collective::broadcast(group, dest, self.span(count), root as isize));
    }

    #[inline(never)]
    pub fn collect(&self, group: Group, count: usize) {
        let dest = self.call.must(self.room());
        self.call.must(collective::collect(group, dest, self.span(count).local()));
    }

    #[inline(never)]
    pub fn fcollect(&self, group: Group, count: usize) {
        let dest = self.span(count.saturating_mul(group.size()));
        self.call.must(collective::fcollect(group, dest, self.span(count).local()));
    }

    #[inline(never)]
    pub fn alltoall(&self, group: Group, count: usize) {
        let total = count.saturating_mul(group.size());
        self.call.must(collective::alltoall(group, self.span(total), self.span(total).local()));
    }

    #[inline(never)]
    pub fn alltoalls(&self, group: Group, dst: isize, sst: isize, count: usize) {
        let (dest, source) =
            self.call.must(self.strided(count.saturating_mul(group.size()), dst, sst));
        let (dest, source) = ((dest, dst as usize), (source.local(), sst as usize));
        self.call.must(collective::alltoall_strided(group, dest, source, count, self.element));
    }

    #[inline(never)]
    pub fn reduce(&self, group: Group, count: usize, fold: &dyn Fold, kind: ReduceKind) {
        self.call.must(collective::reduce(group, self.span(count), self.span(count), fold, kind));
    }
}

#[inline(never)]
pub fn barrier_all(call: Call) {
    call.must_unless_ending(call.engine().world.barrier());
}

#[inline(never)]
pub fn sync_all(call: Call) {
    call.must_unless_ending(call.engine().world.sync(Kind::Barrier));
}

#[inline(never)]
pub fn sync(call: Call, team: TeamHandle) -> i32 {
    call.must_unless_ending(call.team(team).sync(Kind::Barrier));
    0
}

#[inline(always)]
fn group(call: Call, team: TeamHandle) -> Group<'static> {
    let team = call.team(team);
    api::prepare(team);
    Group::Team(team)
}

pub fn broadcast<T>(
    call: Call,
    team: TeamHandle,
    dest: *mut T,
    source: *const T,
    count: usize,
    root: i32,
) -> i32 {
    Buffers::new(call, dest, source).broadcast(group(call, team), count, root, true);
    0
}

pub fn collect<T>(
    call: Call,
    team: TeamHandle,
    dest: *mut T,
    source: *const T,
    count: usize,
) -> i32 {
    Buffers::new(call, dest, source).collect(group(call, team), count);
    0
}

pub fn fcollect<T>(
    call: Call,
    team: TeamHandle,
    dest: *mut T,
    source: *const T,
    count: usize,
) -> i32 {
    Buffers::new(call, dest, source).fcollect(group(call, team), count);
    0
}

pub fn alltoall<T>(
    call: Call,
    team: TeamHandle,
    dest: *mut T,
    source: *const T,
    count: usize,
) -> i32 {
    Buffers::new(call, dest, source).alltoall(group(call, team), count);
    0
}

pub fn alltoalls<T>(
    call: Call,
    team: TeamHandle,
    dest: *mut T,
    source: *const T,
    dst: isize,
    sst: isize,
    count: usize,
) -> i32 {
    Buffers::new(call, dest, source).alltoalls(group(call, team), dst, sst, count);
    0
}

macro_rules! reductions {
    ($($name:ident: $kind:ident),*) => {$(
        pub fn $name<T, O: ReduceOp<T>>(
            call: Call,
            team: TeamHandle,
            dest: *mut T,
            source: *const T,
            count: usize,
        ) -> i32 {
            Buffers::new(call, dest, source).reduce(group(call, team), count, &O::kernel(), ReduceKind::$kind);
            0
        }
    )*};
}

reductions!(reduce: All, inscan: Inclusive, exscan: Exclusive);
