//! Call sites: the places where the program calls the library. They are known only while the job is
//! inspected.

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
    /// A description of the place, or an empty string if the place is unknown. Sites are told apart
    /// by the string's address, so one place must always pass the same string.
    Named(&'static str),
}

/// One routine, called from one place.
pub struct Site {
    /// Sites are numbered from 0, in the order in which this process first met them.
    pub index: usize,
    /// The name of the routine that is called.
    pub routine: &'static str,
    /// What else the members of a collective call must agree on, such as a type and an operator.
    pub signature: &'static str,
    /// The caller's file and line, or as much of that as is known.
    pub place: String,
    /// Whether the routine works on floating-point numbers, if its name says.
    pub(crate) is_on_floats: Option<bool>,
}

/// The address and length of the routine's name, those of the signature, and the place's address.
type SiteKey = (usize, usize, usize, usize, usize);
const CACHE_SLOTS: usize = 64;

thread_local! {
    static CURRENT: Cell<Option<&'static Site>> = const { Cell::new(None) };
    static CACHE: [Cell<Option<(SiteKey, &'static Site)>>; CACHE_SLOTS] =
        const { [const { Cell::new(None) }; CACHE_SLOTS] };
}

impl Site {
    /// The site of a call. Sites are never freed, which is harmless because a program has a bounded
    /// number of them.
    pub fn of(routine: &'static str, signature: &'static str, caller: Caller) -> &'static Self {
        static ALL: Mutex<BTreeMap<SiteKey, &Site>> = Mutex::new(BTreeMap::new());
        let place = match caller {
            Caller::Rust(location) => std::ptr::from_ref(location).addr(),
            Caller::Named(place) => place.as_ptr().addr(),
        };
        let [first, second] = [routine, signature].map(|text| text.as_ptr().addr());
        let key = (first, routine.len(), second, signature.len(), place);
        CACHE.with(|cache| {
            let entry = &cache[(first ^ (place / 8)) % CACHE_SLOTS];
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
                let is_on_floats = routine
                    .starts_with("shmem")
                    .then(|| routine.contains("_float_") || routine.contains("_double_"));
                Box::leak(Box::new(Self { index, routine, signature, place, is_on_floats }))
            });
            entry.set(Some((key, site)));
            site
        })
    }

    /// The site of the library call that this thread is in.
    #[inline]
    pub fn current() -> Option<&'static Self> {
        CURRENT.get()
    }

    /// Records which library call this thread is in.
    #[inline]
    pub(crate) fn set_current(site: Option<&'static Self>) {
        CURRENT.set(site);
    }

    /// Runs `work` as if this thread were in a call from this site.
    pub(crate) fn as_current<T>(&'static self, work: impl FnOnce() -> T) -> T {
        let outer = CURRENT.replace(Some(self));
        let outcome = work();
        CURRENT.set(outer);
        outcome
    }

    /// Like [`Self::current`], but gives a site named "the library" outside any call of the
    /// program.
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
