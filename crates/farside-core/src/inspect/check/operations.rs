//! Checking the operations of a stream.

use super::races::{Race, Touch};
use super::shadow::{ATOMIC, Access, FILLS, PROMPT, WRITES};
use super::{Checker, SITES, SiteText, State};
use crate::kernel::bytes::{Bytes, Read};
use crate::memory::Offset;
use crate::pe::Pe;
use crate::protocol::stream::{Action, Returns};
use crate::site::Site;
use crate::sync::lock;

/// What the checker calls one stream.
#[derive(Clone, Copy)]
pub struct Account {
    number: u64,
    context: usize,
    /// Whether its operations are complete when they return.
    is_prompt: bool,
    /// Whether barriers complete it, although the standard does not promise that.
    is_shared: bool,
}

impl Account {
    /// That of a PE's accesses to its own memory, which are loads and stores.
    pub const OWN: Self = Self { number: u64::MAX, context: 0, is_prompt: true, is_shared: false };
}

impl Checker {
    /// The first account is the default context's.
    pub fn open(&self, is_shared: bool) -> Account {
        let state = &mut *lock(&self.state);
        state.streams += 1;
        let context = state.races.as_mut().map_or(0, |races| races.open(is_shared));
        Account { number: state.streams, context, is_prompt: false, is_shared }
    }

    pub fn close(&self, account: Account) {
        if !account.is_prompt {
            self.quiet(account, &|_| true);
            self.with_races(|races| races.close(account.context, account.is_shared));
        }
    }

    /// Checks an operation that is about to be issued.
    #[inline]
    pub fn before(
        &self,
        account: Account,
        pe: Pe,
        offset: Offset,
        action: Action,
        returns: Returns,
    ) {
        let waited = if returns == Returns::Done { PROMPT } else { 0 };
        let (kind, signal) = match action {
            Action::Put(_, signal) => (WRITES, signal.map(|(word, _)| word)),
            Action::Get(_) => (waited, None),
            Action::Load(_) => (ATOMIC | waited, None),
            Action::Atomic(_, _, old) => (WRITES | ATOMIC | old.map_or(0, |_| waited), None),
        };
        let (len, kind) = (action.extent(), if account.is_prompt { kind | PROMPT } else { kind });
        if signal
            .is_some_and(|word| len > 0 && word.0 < offset.0 + len as u64 && offset.0 < word.0 + 8)
        {
            self.refuse(format_args!(
                "the signal overlaps its payload, {}",
                self.name(offset, len)
            ));
        }
        match action {
            Action::Put(source, _) => self.uses("source", source, false),
            Action::Get(dest) | Action::Load(dest) | Action::Atomic(_, _, Some(dest))
                if kind & PROMPT == 0 =>
            {
                self.touch_local("dest", dest.readable(), WRITES | FILLS, account.context);
            }
            Action::Get(dest) => self.uses("dest", dest.readable(), true),
            _ => {}
        }
        let (context, is_store) = (account.context, account.is_prompt && kind & WRITES != 0);
        self.touch(Touch { pe, offset, len, kind, context, is_store, site: 0 }, signal);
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
    pub fn uses(&self, argument: &'static str, buffer: Bytes<Read>, writes: bool) {
        self.touch_local(
            argument,
            buffer,
            if writes { PROMPT | WRITES | FILLS } else { PROMPT },
            0,
        );
    }

    #[inline]
    fn touch_local(&self, argument: &'static str, buffer: Bytes<Read>, kind: u8, context: usize) {
        let (memory, address, len) = (self.memory.get(), buffer.start().addr(), buffer.len());
        if let Some((pe, offset)) = memory.locate(address, len) {
            memory.check_bounds(argument, offset, len);
            self.touch(Touch { pe, offset, len, kind, context, is_store: false, site: 0 }, None);
        }
    }

    /// Notes that the current call owns a buffer until its stream gives that back.
    ///
    /// # Safety
    /// The buffer lasts until then.
    pub unsafe fn lend(&self, account: Account, pe: Pe, buffer: Bytes<Read>, is_source: bool) {
        // SAFETY: the caller's promise.
        let outcome = lock(&self.state).buffers.lend(
            (account.number, account.is_shared),
            pe,
            unsafe { buffer.unbound() },
            is_source,
        );
        self.must(outcome);
    }

    /// Notes a fence. A store that the checker cannot see may follow it on each PE that `takes_stores`.
    pub fn fence(&self, account: Account, takes_stores: &dyn Fn(Pe) -> bool) {
        self.with_races(|races| {
            races.fence(account.context);
            races.announce_stores(account.context, takes_stores);
        });
    }

    pub fn free_sources(&self, account: Account) {
        let outcome = lock(&self.state).buffers.end(account.number, |_, is_source| is_source);
        self.must(outcome);
    }

    /// Gets from any PE fill buffers on this one, so this one always counts as chosen.
    pub fn quiet(&self, account: Account, chosen: &dyn Fn(Pe) -> bool) {
        self.with_races(|races| {
            races.quiet(account.context, &|pe| pe == self.locality.me() || chosen(pe))
        });
        let outcome = lock(&self.state).buffers.end(account.number, |pe, _| chosen(pe));
        self.must(outcome);
    }

    #[inline]
    fn touch(&self, touch: Touch, signal: Option<Offset>) {
        let mut state = lock(&self.state);
        let State { races: Some(races), published, .. } = &mut *state else { return };
        let site = Site::current_or_unknown();
        let index = site.index.min(SITES - 1);
        if !std::mem::replace(&mut published[index], true) {
            let text = if index == site.index { site.to_string() } else { "some routine".into() };
            self.sites.with(self.locality.me().0, |mut texts| {
                texts.take(SITES)[index] = SiteText::new(&text)
            });
        }
        if let Some(race) = races.touch(Touch { site: index as u16, ..touch }, signal) {
            drop(state);
            self.report(&race);
        }
    }

    #[cold]
    fn report(&self, race: &Race) -> ! {
        let (start, end) =
            (race.earlier.start.max(race.later.start), race.earlier.end.min(race.later.end));
        let site_of = |access: &Access| {
            let site = usize::from(access.site);
            self.sites.with(access.origin.into(), |mut texts| {
                texts.take::<SiteText>(SITES)[site].to_string()
            })
        };
        self.refuse(race.explain(&self.name(Offset(start), (end - start) as usize), site_of))
    }
}
