//! Checking the operations of a stream.

use super::races::{NewAccess, Race};
use super::shadow::{ATOMIC, LOCAL_DEST, RecordedAccess, SYNCHRONOUS, WRITES};
use super::{Checker, CheckerState, SITES, SiteText};
use crate::kernel::bytes::{Bytes, Read};
use crate::memory::Offset;
use crate::pe::Pe;
use crate::protocol::stream::{Action, Returns};
use crate::site::Site;
use crate::sync::lock;

/// How the checker identifies one stream.
#[derive(Clone, Copy)]
pub struct StreamId {
    number: u64,
    context: usize,
    /// Whether the stream's operations are complete when their calls return.
    is_synchronous: bool,
    /// Whether Farside's barriers complete the stream, although the standard does not promise that.
    is_shared: bool,
}

impl StreamId {
    /// The id for a PE's accesses to its own memory, which are loads and stores.
    pub const OWN: Self =
        Self { number: u64::MAX, context: 0, is_synchronous: true, is_shared: false };
}

impl Checker {
    /// Registers a new stream. The first stream is the default context's, so that gets context
    /// number 0.
    pub fn open(&self, is_shared: bool) -> StreamId {
        let state = &mut *lock(&self.state);
        state.streams += 1;
        let context = state.races.as_mut().map_or(0, |races| races.open(is_shared));
        StreamId { number: state.streams, context, is_synchronous: false, is_shared }
    }

    pub fn close(&self, stream: StreamId) {
        if !stream.is_synchronous {
            self.quiet(stream, &|_| true);
            self.with_races(|races| races.close(stream.context, stream.is_shared));
        }
    }

    /// Checks an operation that is about to be issued.
    #[inline]
    pub fn before(
        &self,
        stream: StreamId,
        pe: Pe,
        offset: Offset,
        action: Action,
        returns: Returns,
    ) {
        let waited = if returns == Returns::Done { SYNCHRONOUS } else { 0 };
        let (kind, signal) = match action {
            Action::Put(_, signal) => (WRITES, signal.map(|(word, _)| word)),
            Action::Get(_) => (waited, None),
            Action::Load(_) => (ATOMIC | waited, None),
            Action::Atomic(_, _, old) => (WRITES | ATOMIC | old.map_or(0, |_| waited), None),
        };
        let len = action.extent();
        let kind = if stream.is_synchronous { kind | SYNCHRONOUS } else { kind };
        if signal
            .is_some_and(|word| len > 0 && word.0 < offset.0 + len as u64 && offset.0 < word.0 + 8)
        {
            self.fail(format_args!("the signal overlaps its payload, {}", self.name(offset, len)));
        }
        match action {
            Action::Put(source, _) => self.check_buffer("source", source, false),
            Action::Get(dest) | Action::Load(dest) | Action::Atomic(_, _, Some(dest))
                if kind & SYNCHRONOUS == 0 =>
            {
                self.check_local_access(
                    "dest",
                    dest.readable(),
                    WRITES | LOCAL_DEST,
                    stream.context,
                );
            }
            Action::Get(dest) => self.check_buffer("dest", dest.readable(), true),
            _ => {}
        }
        let context = stream.context;
        let is_store = stream.is_synchronous && kind & WRITES != 0;
        self.check_access(NewAccess { pe, offset, len, kind, context, is_store, site: 0 }, signal);
    }

    /// Notes what an operation has read.
    #[inline]
    pub fn after(&self, pe: Pe, offset: Offset, action: Action) {
        if let Action::Load(_) | Action::Atomic(_, _, Some(_)) = action {
            self.with_races(|races| races.fetched(pe, offset));
        }
    }

    /// Checks an access by the current call to a local buffer, which may be symmetric.
    #[inline]
    pub fn check_buffer(&self, argument: &'static str, buffer: Bytes<Read>, writes: bool) {
        self.check_local_access(
            argument,
            buffer,
            if writes { SYNCHRONOUS | WRITES | LOCAL_DEST } else { SYNCHRONOUS },
            0,
        );
    }

    #[inline]
    fn check_local_access(
        &self,
        argument: &'static str,
        buffer: Bytes<Read>,
        kind: u8,
        context: usize,
    ) {
        let memory = self.memory.get();
        let address = buffer.start().addr();
        let len = buffer.len();
        if let Some((pe, offset)) = memory.locate(address, len) {
            memory.check_bounds(argument, offset, len);
            self.check_access(
                NewAccess { pe, offset, len, kind, context, is_store: false, site: 0 },
                None,
            );
        }
    }

    /// Records that the program must not change `buffer` until the stream completes the current
    /// call's operation.
    ///
    /// # Safety
    /// The buffer must stay valid until the operation is complete.
    pub unsafe fn add_pending_buffer(
        &self,
        stream: StreamId,
        pe: Pe,
        buffer: Bytes<Read>,
        is_source: bool,
    ) {
        // SAFETY: the caller's promise.
        let outcome = lock(&self.state).buffers.add(
            (stream.number, stream.is_shared),
            pe,
            unsafe { buffer.unbound() },
            is_source,
        );
        self.fail_on_error(outcome);
    }

    /// Notes a fence. `takes_stores` selects the PEs to which the program may then make plain
    /// stores, which the checker cannot see.
    pub fn fence(&self, stream: StreamId, takes_stores: &dyn Fn(Pe) -> bool) {
        self.with_races(|races| {
            races.fence(stream.context);
            races.announce_stores(stream.context, takes_stores);
        });
    }

    pub fn free_sources(&self, stream: StreamId) {
        let outcome = lock(&self.state).buffers.end(stream.number, |_, is_source| is_source);
        self.fail_on_error(outcome);
    }

    /// Notes a quiet of the `chosen` PEs. This PE always counts as chosen, because gets from any PE
    /// write to buffers here.
    pub fn quiet(&self, stream: StreamId, chosen: &dyn Fn(Pe) -> bool) {
        self.with_races(|races| {
            races.quiet(stream.context, &|pe| pe == self.locality.me() || chosen(pe))
        });
        let outcome = lock(&self.state).buffers.end(stream.number, |pe, _| chosen(pe));
        self.fail_on_error(outcome);
    }

    #[inline]
    fn check_access(&self, access: NewAccess, signal: Option<Offset>) {
        let mut state = lock(&self.state);
        let CheckerState { races: Some(races), published, .. } = &mut *state else { return };
        let site = Site::current_or_unknown();
        let index = site.index.min(SITES - 1);
        if !std::mem::replace(&mut published[index], true) {
            let text = if index == site.index { site.to_string() } else { "some routine".into() };
            self.sites.with(self.locality.me().0, |mut texts| {
                texts.take(SITES)[index] = SiteText::new(&text)
            });
        }
        if let Some(race) = races.record(NewAccess { site: index as u16, ..access }, signal) {
            drop(state);
            self.report(&race);
        }
    }

    #[cold]
    fn report(&self, race: &Race) -> ! {
        let (start, end) =
            (race.earlier.start.max(race.later.start), race.earlier.end.min(race.later.end));
        let site_of = |access: &RecordedAccess| {
            let site = usize::from(access.site);
            self.sites.with(access.origin.into(), |mut texts| {
                texts.take::<SiteText>(SITES)[site].to_string()
            })
        };
        self.fail(race.explain(&self.name(Offset(start), (end - start) as usize), site_of))
    }
}
