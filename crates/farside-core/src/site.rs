//! Sites: where the program calls the library. They are known only while the job is inspected.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fmt;
use std::panic::Location;
use std::sync::{Mutex, PoisonError};

/// Where a call comes from.
#[derive(Clone, Copy)]
pub enum Caller {
    /// Rust code.
    Rust(&'static Location<'static>),
    /// A place in words, which is empty if it is unknown. One place is always the same string.
    Named(&'static str),
}

/// One routine, called from one place.
pub struct Site {
    /// Sites are numbered from 0, in the order in which this process first met them.
    pub index: usize,
    /// The routine.
    pub routine: &'static str,
    /// What else the members of a collective call must agree on, such as a type and an operator.
    pub signature: &'static str,
    /// A file and a line, or less.
    pub place: String,
}

type Key = (usize, usize, usize, usize, usize);
const RECENT: usize = 64;

thread_local! {
    static CURRENT: Cell<Option<&'static Site>> = const { Cell::new(None) };
    static CACHE: [Cell<Option<(Key, &'static Site)>>; RECENT] =
        const { [const { Cell::new(None) }; RECENT] };
}

impl Site {
    /// The site of a call. Sites last as long as the process, and a program has only so many.
    pub fn of(routine: &'static str, signature: &'static str, caller: Caller) -> &'static Self {
        static ALL: Mutex<BTreeMap<Key, &Site>> = Mutex::new(BTreeMap::new());
        let place = match caller {
            Caller::Rust(location) => std::ptr::from_ref(location).addr(),
            Caller::Named(place) => place.as_ptr().addr(),
        };
        let [first, second] = [routine, signature].map(|text| text.as_ptr().addr());
        let key = (first, routine.len(), second, signature.len(), place);
        CACHE.with(|cache| {
            let entry = &cache[(first ^ (place / 8)) % RECENT];
            if let Some((_, site)) = entry.get().filter(|(known, _)| *known == key) {
                return site;
            }
            let mut all = ALL.lock().unwrap_or_else(PoisonError::into_inner);
            let index = all.len();
            let site = *all.entry(key).or_insert_with(|| {
                let place = match caller {
                    Caller::Rust(location) => format!("{}:{}", location.file(), location.line()),
                    Caller::Named(place) => place.into(),
                };
                Box::leak(Box::new(Self { index, routine, signature, place }))
            });
            entry.set(Some((key, site)));
            site
        })
    }

    /// The call that this thread is in.
    #[inline]
    pub fn current() -> Option<&'static Self> {
        CURRENT.get()
    }

    /// Says which call this thread is in.
    #[inline]
    pub(crate) fn set_current(site: Option<&'static Self>) {
        CURRENT.set(site);
    }

    /// The same as [`Self::current`], with a stand-in for the library's own work.
    pub fn current_or_unknown() -> &'static Self {
        Self::current().unwrap_or_else(|| Self::of("the library", "", Caller::Named("")))
    }
}

impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let at = if self.place.is_empty() { "" } else { " at " };
        write!(f, "{}{at}{}", self.routine, self.place)
    }
}
