//! Checking the loads and stores of instrumented code, and following how its threads synchronise.
//!
//! A load of a flag is no race, but synchronises as a wait does. A load counts as such a *poll* if it is volatile or atomic,
//! or if the machine code shows that the program tests its value.

use super::access::{
    ATOMIC, AtomicType, BRANCH, PLAIN, RecordedAccess, SYNCHRONOUS, UNRESOLVED, WRITES,
};
use super::races::{Location, RaceDetector, SyncObject};
use super::{Checker, CheckerState};
use crate::code::{CodeReader, LoadUse};
use crate::memory::Offset;
use crate::os::instrumentation::{Condition, Event, Listener, PlainRun, RunKind, recorder};
use crate::os::stack::with_enough_stack;
use crate::progress::subject::about;
use crate::progress::waiter::{Awaited, Wait, Waiter};
use crate::site::{Caller, Site};
use crate::sync::lock;
use rustc_hash::FxHashMap;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

/// The object that every volatile store releases to the PE's other threads. No real object has this address.
const FLAG_STORES: usize = 0;

/// What is known of an instruction that has accessed memory that other PEs can reach.
#[derive(Clone, Copy)]
struct Instruction {
    site: &'static Site,
    load_use: LoadUse,
}

/// By address.
#[derive(Default)]
pub struct Instructions(FxHashMap<usize, Instruction>);

/// The site of the access that the instruction at `code` makes.
pub fn site_of(code: usize, writes: bool) -> &'static Site {
    let place = (CodeReader::get().place)(code);
    Site::of(if writes { "a store" } else { "a load" }, "", Caller::Named(place))
}

impl Instructions {
    #[inline]
    fn get(&mut self, &PlainRun { code, kind, .. }: &PlainRun) -> Instruction {
        *self.0.entry(code).or_insert_with(|| Instruction {
            site: site_of(code, kind == RunKind::Store),
            load_use: match kind {
                RunKind::Load => (CodeReader::get().load_use)(code),
                RunKind::TestedLoad => LoadUse::Branch,
                _ => LoadUse::Data,
            },
        })
    }

    /// The record of a run that the calling thread has made.
    #[inline]
    fn record_of(
        &mut self,
        races: &mut RaceDetector,
        run: &PlainRun,
        at: Location,
    ) -> RecordedAccess {
        let instruction = at.is_shared.then(|| self.get(run));
        let kind = match (run.kind, instruction.map(|instruction| instruction.load_use)) {
            (RunKind::Store | RunKind::VolatileStore, _) => WRITES,
            (_, Some(LoadUse::Branch | LoadUse::Loop)) => BRANCH,
            _ => 0,
        };
        let recorder = races.threads.recorder.filter(|_| !at.is_shared);
        RecordedAccess {
            number: run.code as u64,
            generation: recorder.map_or(0, |recorder| (recorder.generation_of_runs)()),
            peer: run.stride,
            atomic_type: AtomicType { size: run.size as u8, class: AtomicType::ANY },
            site: instruction.map_or(UNRESOLVED, |instruction| races.site_index(instruction.site)),
            ..races.access(at.start, run.len, kind | PLAIN | SYNCHRONOUS)
        }
    }
}

/// Notes that the calling thread may have seen another thread's volatile store.
pub fn acquire_flag_stores(races: &mut RaceDetector) {
    if races.threads.share_private_memory() {
        races.threads_to_change().acquire(FLAG_STORES);
    }
}

/// Notes that the calling thread has polled these bytes.
fn poll(races: &mut RaceDetector, at: Location, address: usize, len: usize) {
    if at.is_shared {
        races.saw((at.pe, 0), at.start, len);
    }
    if races.threads.share_private_memory() {
        races.threads_to_change().acquire(address);
    }
    acquire_flag_stores(races);
}

impl Checker {
    /// Starts to hear what the program does outside the library, if the process has a recorder.
    pub fn listen(self: &Arc<Self>, waiter: Arc<Waiter>) {
        let Some(recorder) = recorder() else { return };
        let target = &*Box::leak(Box::new((self.clone(), waiter)));
        if recorder.attach(Listener { target, take_runs, take_event, wait }) {
            self.is_instrumented.store(true, Relaxed);
            if let Some(races) = &mut lock(&self.state).races {
                races.threads.recorder = Some(recorder);
            }
        }
    }

    /// Adds a run to `located`, with its location. A run with gaps may pass from one block or one PE to another, and is then taken apart.
    #[inline]
    fn locate_run(&self, run: PlainRun, located: &mut Vec<(PlainRun, Location)>) {
        let at = self.locate(run.start, run.len);
        let is_in_one_piece = || {
            let ends = [run.elements().next(), run.elements().next_back()].into_iter().flatten();
            ends.map(|end| (self.locate(end.start, end.len), end.start - run.start)).all(
                |(end, skip)| {
                    (end.pe, end.start.0, end.is_shared)
                        == (at.pe, at.start.0 + skip as u64, at.is_shared)
                },
            ) && self.overrun(&run, at).is_none()
        };
        if run.stride == 0 || is_in_one_piece() {
            located.push((run, at));
        } else {
            located.extend(
                run.elements().map(|element| (element, self.locate(element.start, element.len))),
            );
        }
    }

    fn check_runs(&self, runs: &[PlainRun]) {
        let (mut overruns, mut located) = (Vec::new(), Vec::with_capacity(runs.len()));
        self.with_state(|CheckerState { races, instructions, .. }| {
            let races = races.as_mut()?;
            let (mut accessed, watches_private) = (Vec::new(), races.watches_private_memory());
            runs.iter().for_each(|&run| self.locate_run(run, &mut located));
            // The runs are in no order, so every poll counts as having come first.
            for &(ref run, at) in &located {
                overruns.extend(self.overrun(run, at).map(|text| (*run, text)));
                let load_use =
                    if at.is_shared { instructions.get(run).load_use } else { LoadUse::Data };
                if run.kind == RunKind::VolatileLoad || load_use == LoadUse::Loop && run.len <= 8 {
                    poll(races, at, run.start, run.len);
                } else if at.is_shared || watches_private {
                    if load_use != LoadUse::Data {
                        races.tested(at.pe, at.start, run.len);
                    }
                    accessed.push((run, at));
                }
            }
            let mut records = Vec::with_capacity(accessed.len());
            for group in accessed.chunk_by(|a, b| a.1.pe == b.1.pe) {
                let record = |&(run, at): &(_, Location)| {
                    (instructions.record_of(races, run, at), at.is_shared)
                };
                records.extend(group.iter().map(record));
                races.record_local(group[0].1.pe, &records);
                records.clear();
            }
            Some(())
        });
        overruns.into_iter().for_each(|(run, text)| self.report_overrun(&run, &text));
    }

    /// What is wrong with a run, if it is in the symmetric heap and leaves its block.
    #[inline]
    fn overrun(&self, run: &PlainRun, at: Location) -> Option<String> {
        let memory = self.memory.get();
        let offset = Some(Offset(at.start.0)).filter(|offset| offset.0 < Offset::DEVICE.0)?;
        let address = memory.heap().start() + offset.0 as usize;
        memory.objects()?.outside_blocks(address, run.len)
    }

    #[cold]
    fn report_overrun(&self, run: &PlainRun, problem: &str) {
        let writes = matches!(run.kind, RunKind::Store | RunKind::VolatileStore);
        let site = site_of(run.code, writes);
        site.as_current(|| self.reports.report([&site.to_string(); 2], problem));
    }

    /// Records a store that may set a flag, before it is made. Returns whether its bytes may be polled through a pointer.
    fn check_flag_store(&self, run: PlainRun, is_atomic: bool) -> bool {
        let at = self.locate(run.start, run.len);
        if let Some(problem) = self.overrun(&run, at) {
            self.report_overrun(&run, &problem);
        }
        self.with_state(|CheckerState { races, instructions, .. }| {
            let races = races.as_mut()?;
            let mut access = instructions.record_of(races, &run, at);
            access.kind |= if is_atomic { ATOMIC } else { 0 };
            if at.is_shared {
                races.record_local(at.pe, &[]);
                races.record((at.pe, 0), access, None, None);
            } else if races.watches_private_memory() {
                races.record_local(at.pe, &[(access, false)]);
            }
            if races.threads.share_private_memory() {
                races.threads_to_change().release(if is_atomic { run.start } else { FLAG_STORES });
            }
            Some(())
        });
        at.is_shared && (self.has_pointers.load(Relaxed) || at.pe != self.locality.me())
    }

    fn follow(&self, event: Event, address: usize, len: usize, code: usize) -> bool {
        let store = PlainRun {
            code,
            start: address,
            len,
            stride: 0,
            size: len as u16,
            kind: RunKind::Store,
        };
        match event {
            Event::Release => self.with_races(|races| races.threads_to_change().release(address)),
            Event::Acquire => self.with_races(|races| races.threads_to_change().acquire(address)),
            Event::Send => self.with_races(|races| races.release(SyncObject::messages(address))),
            Event::Receive => self.acquire(SyncObject::messages(address)),
            Event::AtomicStore => return self.check_flag_store(store, true),
            Event::FlagStore => return self.check_flag_store(store, false),
            Event::AtomicLoad => {
                self.with_races(|races| poll(races, self.locate(address, len), address, len))
            }
            Event::ThreadEnd => self.with_races(|races| races.threads.end()),
        }
        false
    }
}

type Target = (Arc<Checker>, Arc<Waiter>);

/// # Safety
/// `runs` points to `count` runs.
unsafe extern "C" fn take_runs((checker, _): &'static Target, runs: *const PlainRun, count: usize) {
    // SAFETY: the caller's promise.
    let runs = unsafe { std::slice::from_raw_parts(runs, count) };
    with_enough_stack(|| checker.check_runs(runs));
}

extern "C" fn take_event(
    (checker, _): &'static Target,
    event: Event,
    address: usize,
    len: usize,
    code: usize,
) -> c_int {
    let is_active = checker.is_active.load(Relaxed);
    (is_active && with_enough_stack(|| checker.follow(event, address, len, code))).into()
}

/// # Safety
/// `routine` is a static string, and `is_over` may be called with `argument`.
unsafe extern "C" fn wait(
    (checker, waiter): &'static Target,
    routine: *const c_char,
    is_over: Condition,
    argument: *mut c_void,
) {
    // SAFETY: the caller's promise.
    let (routine, mut is_over) =
        unsafe { (CStr::from_ptr(routine).to_str().unwrap_or(""), || is_over(argument) != 0) };
    let mut wait = || waiter.eventually(Awaited::Anyone, &mut is_over).is_ok();
    // A peer that has exited is the MPI library's business.
    let has_waited = checker.is_active.load(Relaxed)
        && with_enough_stack(|| about(|_| (routine, String::new()), &mut wait));
    while !has_waited && !is_over() {
        std::thread::yield_now();
    }
}
