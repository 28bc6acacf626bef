//! Mailboxes.

use crate::call::Call;
use crate::constants::{ERR_FAILED, MAILBOX_INVALID};
use crate::handle::{MailboxHandle, TeamHandle};
use crate::state::{CreatedMailbox, MAILBOXES};
use farside_core::api::limits::{MAX_MAILBOX_ITEM, MAX_MAILBOXES};
use farside_core::api::mailbox::{self, Mailbox};
use farside_core::api::window::WindowRegistry;
use farside_core::api::{Error, Fault, Result, process};

/// A pointer to a `shmemx_mailbox_handler_t`.
pub type Handler = Option<unsafe extern "C" fn(*const u8, usize, *mut u8)>;

fn check(item_bytes: usize, handler: Handler) -> Result<usize> {
    let problem = if !(1..=MAX_MAILBOX_ITEM).contains(&item_bytes) {
        format!("item_bytes is {item_bytes}, but an item has 1 to {MAX_MAILBOX_ITEM} bytes")
    } else if handler.is_none() {
        "the handler is null".into()
    } else if MAILBOXES.values().count() == MAX_MAILBOXES {
        format!("a PE can hold {MAX_MAILBOXES} mailboxes; destroy one first")
    } else {
        return Ok(item_bytes);
    };
    Err(Fault::Argument.of(problem))
}

pub unsafe fn create(
    call: Call,
    team: TeamHandle,
    item_bytes: usize,
    handler: Handler,
    argument: *mut u8,
    out: *mut MailboxHandle,
) -> i32 {
    // SAFETY: the C contract.
    unsafe { call.write_result("box", out, MAILBOX_INVALID) };
    let Some(members) = call.team_or_invalid(team) else { return ERR_FAILED };
    let registry = call.must(WindowRegistry::of_process(call.engine()));
    let run = Box::new(move |_: &Mailbox, items: &[u8]| {
        if let Some(handler) = handler {
            // SAFETY: the C contract.
            unsafe { handler(items.as_ptr(), items.len() / item_bytes, argument) }
        }
    });
    match Mailbox::create(call.routine(), (registry, members), check(item_bytes, handler), run) {
        Ok(mailbox) => {
            let created = CreatedMailbox { mailbox, item_bytes, team };
            let handle = MAILBOXES.insert(created, MAX_MAILBOXES);
            let handle = handle.unwrap_or_else(|| call.fail("this PE has too many mailboxes"));
            // SAFETY: the C contract.
            unsafe { out.write(MailboxHandle(handle)) };
            0
        }
        Err(
            error @ (Error::Window(..) | Error::UnequalMailboxes { .. } | Error::PoolExhausted(_)),
        ) => {
            call.explain(error);
            ERR_FAILED
        }
        Err(error) => call.fail(error),
    }
}

fn find(call: Call, handle: MailboxHandle) -> &'static CreatedMailbox {
    call.engine();
    match MAILBOXES.get(handle.0) {
        Some(created) if created.mailbox.is_served_here() => created,
        Some(_) => call.fail(Error::ForeignMailbox),
        None if handle == MAILBOX_INVALID => call.fail("the mailbox is SHMEMX_MAILBOX_INVALID"),
        None => call.fail(format_args!("mailbox {:#x} was destroyed, or never created", handle.0)),
    }
}

/// The fast path of a send. It returns `None`, having done nothing, if the batch is full or an argument is wrong.
#[inline(always)]
unsafe fn try_send(handle: MailboxHandle, item: *const u8, rank: i32) -> Option<i32> {
    let &CreatedMailbox { ref mailbox, item_bytes, .. } =
        MAILBOXES.get(handle.0).filter(|_| !item.is_null())?;
    let place = match mailbox.cursors().get(rank as usize) {
        Some(cursor) => cursor.take(item_bytes)?,
        None => mailbox.reserve(rank as usize, item_bytes)?,
    };
    // SAFETY: the C contract covers `item`, and the mailbox has reserved `place`. The common lengths need no call.
    unsafe {
        match item_bytes {
            8 => place.copy_from_nonoverlapping(item, 8),
            4 => place.cast::<u32>().write_unaligned(item.cast::<u32>().read_unaligned()),
            16 => place.cast::<u128>().write_unaligned(item.cast::<u128>().read_unaligned()),
            _ => place.copy_from_nonoverlapping(item, item_bytes),
        }
    }
    Some(0)
}

#[inline(always)]
pub unsafe fn send(call: Call, handle: MailboxHandle, item: *const u8, rank: i32) -> i32 {
    // SAFETY: the C contract.
    unsafe { try_send(handle, item, rank).unwrap_or_else(|| send_slowly(handle, item, rank, call)) }
}

#[cold]
#[inline(never)]
unsafe fn send_slowly(handle: MailboxHandle, item: *const u8, rank: i32, call: Call) -> i32 {
    call.run("", || {
        let CreatedMailbox { mailbox, item_bytes, .. } = find(call, handle);
        let size = mailbox.size();
        if rank as usize >= size {
            call.fail(Error::NoSuchPe { argument: "pe", rank: rank as isize, size });
        }
        call.require("item", item, *item_bytes);
        // The handlers that are about to run may change the program's item.
        // SAFETY: the C contract.
        let item = unsafe { std::slice::from_raw_parts(item, *item_bytes) }.to_vec();
        loop {
            call.must(mailbox.make_room(call.routine(), rank as usize));
            // SAFETY: the copy is a whole item.
            if let Some(status) = unsafe { try_send(handle, item.as_ptr(), rank) } {
                return status;
            }
        }
    })
}

pub fn drain(call: Call, handle: MailboxHandle) -> i32 {
    call.must(mailbox::drain(call.routine(), call.team(find(call, handle).team)));
    0
}

pub unsafe fn destroy(call: Call, handle: MailboxHandle) {
    if handle != MAILBOX_INVALID && !process::has_dropped_out() {
        drain(call, handle);
        call.must(find(call, handle).mailbox.free());
        // SAFETY: the mailbox is this thread's, and `drain` has refused to run in a handler.
        drop(unsafe { MAILBOXES.remove(handle.0) });
    }
}

/// Closes the mailboxes that the program has not destroyed. Their memory is kept, since peers may have sent to it.
pub unsafe fn close_all(call: Call) {
    // SAFETY: the C contract.
    for CreatedMailbox { mailbox, .. } in unsafe { MAILBOXES.remove_all(|_| true) } {
        if !mailbox.is_drained() {
            call.explain(
                "a mailbox still has items, which are lost; call shmemx_mailbox_drain first",
            );
        }
        if mailbox.is_served_here() {
            mailbox.close();
        }
        // Dropping it would wait for peers that may have exited, and its count of references may belong to another thread.
        std::mem::forget(mailbox);
    }
}
