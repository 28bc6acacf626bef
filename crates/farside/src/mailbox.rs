//! Mailboxes, and the scope in which they are open.
//!
//! Invariant: the engine holds a handler only until the end of the scope that has opened it, so a handler may borrow what outlives that scope.

use crate::block::element_size;
use crate::error::{InRoutine, Result};
use crate::inspect;
use crate::panic;
use crate::team::Team;
use bytemuck::Pod;
use farside_core::api::limits::MAX_MAILBOX_ITEM;
use farside_core::api::mailbox::{self as engine, BATCH_ALIGN, Cursor, Handler};
use farside_core::api::{self, Fault};
use std::cell::RefCell;
use std::fmt;
use std::marker::PhantomData;
use std::rc::Rc;

impl Team<'_> {
    /// Runs `work`, which may open [mailboxes](Mailbox) on this team. Collective.
    ///
    /// When `work` returns `Ok`, the scope [drains](Mailboxes::drain) the mailboxes and frees them.
    ///
    /// ```
    /// # farside::run(|job| {
    /// let mut counts = vec![0; 10];
    /// job.world().mailboxes(|scope| {
    ///     let bins = scope.open(|bins: &[usize], _| bins.iter().for_each(|&bin| counts[bin] += 1))?;
    ///     for key in 0..1000 * job.pes() {
    ///         bins.send(key % job.pes(), key / job.pes() % 10);
    ///     }
    ///     Ok(())
    /// })?;
    /// assert_eq!(counts, [100 * job.pes(); 10]);
    /// # farside::Result::<()>::Ok(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// If `work` fails. The scope then waits for no other member, items may be lost, and the memory that peers
    /// write to is not released.
    #[track_caller]
    pub fn mailboxes<'env, R>(
        &'env self,
        work: impl for<'scope> FnOnce(&'scope Mailboxes<'scope, 'env>) -> Result<R>,
    ) -> Result<R> {
        const ROUTINE: &str = "Team::mailboxes";
        /// Takes the handlers back, however the scope ends.
        struct Guard<'a>(&'a Opened);
        impl Drop for Guard<'_> {
            fn drop(&mut self) {
                // Dropping a handler may send, or even open a mailbox, so none is dropped while another is open.
                let close_all =
                    || self.0.borrow().iter().filter_map(|opened| opened.close()).collect();
                while let [_, ..] = Vec::as_slice(&close_all()) {}
            }
        }
        let scope =
            Mailboxes { team: self.core(), opened: RefCell::default(), lifetimes: PhantomData };
        let guard = Guard(&scope.opened);
        let output = panic::guard(|| work(&scope))?;
        let call = inspect::enter(ROUTINE);
        engine::drain(ROUTINE, scope.team).in_routine(ROUTINE)?;
        drop((call, guard));
        let _call = inspect::enter(ROUTINE);
        scope.opened.borrow().iter().try_for_each(|opened| opened.free()).in_routine(ROUTINE)?;
        Ok(output)
    }
}

type Opened = RefCell<Vec<Rc<engine::Mailbox>>>;

/// The scope of some mailboxes. [`Team::mailboxes`] makes one.
pub struct Mailboxes<'scope, 'env: 'scope> {
    team: &'env api::Team,
    opened: Opened,
    lifetimes: PhantomData<(*mut &'scope (), *mut &'env ())>,
}

/// The bytes in front of a slice of `T`s, which hold its length in bytes. Slices are padded to a multiple of this too.
const fn prefix<T>() -> usize {
    if align_of::<T>() > 4 { align_of::<T>() } else { 4 }
}

/// The bytes in a `T`. A call fails to compile if a mailbox cannot carry the type.
const fn item_size<T>() -> usize {
    const {
        assert!(align_of::<T>() <= BATCH_ALIGN, "a mailbox aligns items to 64 bytes at most");
        assert!(size_of::<T>() <= MAX_MAILBOX_ITEM, "an item has 64 KiB at most");
        element_size::<T>()
    }
}

impl<'scope> Mailboxes<'scope, '_> {
    fn create<T: ?Sized>(
        &'scope self,
        routine: &'static str,
        item_len: api::Result<usize>,
        mut handler: impl FnMut(&[u8], Mailbox<'scope, T>) + 'scope,
    ) -> Result<Mailbox<'scope, T>> {
        let len = *item_len.as_ref().unwrap_or(&0);
        let handle = move |core: &engine::Mailbox| {
            // SAFETY: `opened` keeps the mailbox until the scope is dropped.
            let core = unsafe { &*std::ptr::from_ref(core) };
            Mailbox { cursors: core.cursors(), core, max_len: len, item: PhantomData }
        };
        let handler: Handler<'scope> =
            Box::new(move |core, items| panic::guard(|| handler(items, handle(core))));
        // SAFETY: this only erases a lifetime. The scope's guard takes the handler back.
        let handler = unsafe { std::mem::transmute::<Handler<'scope>, Handler<'static>>(handler) };
        let registry = crate::staging::registry(routine);
        let core = engine::Mailbox::create(routine, (registry, self.team), item_len, handler)
            .in_routine(routine)?;
        self.opened.borrow_mut().push(core.clone());
        Ok(handle(&core))
    }

    /// Opens a mailbox for items of one type. Collective.
    ///
    /// `handler` gets a batch of items, and the mailbox itself, so that it can send more. To have it send to another mailbox,
    /// open that one first and write `move`.
    ///
    /// # Errors
    /// If the members' items differ in size, if there is no memory, or if the caller is a handler.
    #[track_caller]
    pub fn open<T: Pod>(
        &'scope self,
        mut handler: impl FnMut(&[T], Mailbox<'scope, T>) + 'scope,
    ) -> Result<Mailbox<'scope, T>> {
        let _call = inspect::enter_on::<T>("Mailboxes::open");
        self.create("Mailboxes::open", Ok(item_size::<T>()), move |items, mailbox| {
            handler(bytemuck::cast_slice(items), mailbox)
        })
    }

    /// Like [`open`](Self::open), for items that are slices of up to `max_len` elements. `handler` gets one slice at a time.
    ///
    /// ```
    /// # farside::run(|job| {
    /// let mut letters = 0;
    /// job.world().mailboxes(|scope| {
    ///     let words = scope.open_for_slices(100, |word: &[u8], _| letters += word.len())?;
    ///     words.send((job.pe() + 1) % job.pes(), b"irregular");
    ///     Ok(())
    /// })?;
    /// assert_eq!(letters, 9);
    /// # farside::Result::<()>::Ok(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// Also fails if `max_len` elements take more than 64 KiB.
    #[track_caller]
    pub fn open_for_slices<T: Pod>(
        &'scope self,
        max_len: usize,
        mut handler: impl FnMut(&[T], Mailbox<'scope, [T]>) + 'scope,
    ) -> Result<Mailbox<'scope, [T]>> {
        const ROUTINE: &str = "Mailboxes::open_for_slices";
        let _call = inspect::enter_on::<[T; 0]>(ROUTINE);
        let item_len = match max_len.saturating_mul(item_size::<T>()) {
            bytes @ ..=MAX_MAILBOX_ITEM => Ok(prefix::<T>() + bytes),
            _ => Err(Fault::Argument.of(format_args!(
                "{max_len} elements are past an item's limit of {MAX_MAILBOX_ITEM} bytes"
            ))),
        };
        self.create(ROUTINE, item_len, move |mut items, mailbox| {
            while let Some(&len) = items.first_chunk() {
                let len = u32::from_ne_bytes(len) as usize;
                let (item, rest) =
                    items[prefix::<T>()..].split_at(len.next_multiple_of(prefix::<T>()));
                handler(bytemuck::cast_slice(&item[..len]), mailbox);
                items = rest;
            }
        })
    }

    /// Waits until every item in the team's mailboxes has been handled on every member, including the items that handlers
    /// send meanwhile. Collective. The mailboxes can be used again afterwards.
    ///
    /// # Errors
    /// If a member is in another collective call, or if the caller is a handler.
    #[track_caller]
    pub fn drain(&self) -> Result<()> {
        let _call = inspect::enter("Mailboxes::drain");
        engine::drain("Mailboxes::drain", self.team).in_routine("Mailboxes::drain")
    }
}

impl fmt::Debug for Mailboxes<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Mailboxes").field("open", &self.opened.borrow().len()).finish()
    }
}

/// Sends items to any member of a team, where a handler gets them in batches and in no set order. See [`Team::mailboxes`].
///
/// A handler runs on the thread that opened its mailbox, inside a `send`, a `drain` or an `open` of any mailbox, and never
/// inside another handler.
///
/// A send waits if its target is not taking items. So between a send and the next drain, a member must not wait for
/// another in any other way, such as in a barrier. A handler's send never waits; its items are queued instead.
pub struct Mailbox<'scope, T: ?Sized> {
    cursors: &'scope [Cursor],
    core: &'scope engine::Mailbox,
    /// The most bytes in an item.
    max_len: usize,
    item: PhantomData<fn(&T) -> &T>,
}

impl<T: ?Sized> Clone for Mailbox<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T: ?Sized> Copy for Mailbox<'_, T> {}

/// Finds room for an item whose batch is full, or that is to be forwarded.
#[inline(never)]
#[track_caller]
fn reserve_slowly(core: &engine::Mailbox, rank: usize, len: usize) -> *mut u8 {
    const ROUTINE: &str = "Mailbox::send";
    loop {
        if let Some(place) = core.reserve(rank, len) {
            return place;
        }
        assert!(
            rank < core.size(),
            "rank {rank} is out of range; the team's are 0 to {}",
            core.size() - 1
        );
        let _call = inspect::enter(ROUTINE);
        core.make_room(ROUTINE, rank).or_end_job(ROUTINE);
    }
}

impl<T: ?Sized> Mailbox<'_, T> {
    #[inline(always)]
    #[track_caller]
    fn reserve(self, rank: usize, len: usize) -> *mut u8 {
        match self.cursors.get(rank).and_then(|cursor| cursor.take(len)) {
            Some(place) => place,
            None => {
                api::cold_path();
                reserve_slowly(self.core, rank, len)
            }
        }
    }
}

impl<T: Pod> Mailbox<'_, T> {
    /// Sends `item` to the member of this `rank`. The item may stay in a batch until the next drain.
    ///
    /// # Panics
    /// If there is no such rank.
    #[inline(always)]
    #[track_caller]
    pub fn send(self, rank: usize, item: T) {
        // SAFETY: the mailbox has reserved these bytes.
        unsafe { self.reserve(rank, size_of::<T>()).cast::<T>().write_unaligned(item) }
    }
}

impl<T: Pod> Mailbox<'_, [T]> {
    /// Sends a copy of `item` to the member of this `rank`. The item may stay in a batch until the next drain.
    ///
    /// # Panics
    /// If there is no such rank, or if the item is longer than the mailbox allows.
    #[inline]
    #[track_caller]
    pub fn send(self, rank: usize, item: &[T]) {
        let (len, most) = (size_of_val(item), (self.max_len - prefix::<T>()) / size_of::<T>());
        assert!(
            item.len() <= most,
            "an item of {} elements is past the mailbox's {most}",
            item.len()
        );
        let place = self.reserve(rank, prefix::<T>() + len.next_multiple_of(prefix::<T>()));
        // SAFETY: the mailbox has reserved these bytes, and no reference to them exists.
        unsafe {
            place.cast::<u32>().write_unaligned(len as u32);
            place.add(prefix::<T>()).copy_from_nonoverlapping(item.as_ptr().cast(), len);
        }
    }
}

impl<T: ?Sized> fmt::Debug for Mailbox<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Mailbox").field("size", &self.core.size()).finish_non_exhaustive()
    }
}
