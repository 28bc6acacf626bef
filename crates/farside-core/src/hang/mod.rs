//! Saying where each PE of a job is: when the job is ended from outside, when the user asks, and in a deadlock.
//!
//! A running PE publishes nothing. A *survey* raises a counter in each node's shared memory. A thread that is in a long
//! wait sees that at its next liveness check, and writes what it waits for. The agent writes where the pending plans
//! are. A PE that does not answer is in the program's own code.

mod summary;
mod survey;
mod table;

pub use survey::RunningJob;

use crate::code::CodeReader;
use crate::error::Result;
use crate::kernel::bytes::{Bytes, Read};
use crate::memory::LateMemory;
use crate::memory::regions::{MessageRegion, RegionId, RegionTable};
use crate::os::file::SharedFile;
use crate::os::stack::with_enough_stack;
use crate::os::threads::LibraryThread;
use crate::progress::subject;
use crate::progress::waiter::Activity;
use crate::runtime::Runtime;
use crate::site::Site;
use crate::sync::lock;
use std::cell::Cell;
use std::sync::atomic::Ordering::*;
use std::sync::{Arc, Mutex};
use table::{Entry, StatusTable};

/// What this PE's threads have answered to one question.
#[derive(Default)]
struct Answers {
    question: u32,
    /// The call and the detail of each waiting thread.
    waits: Vec<(String, String)>,
    pending_work: String,
}

/// One PE's side of surveys.
pub struct Respondent {
    table: StatusTable,
    runtime: Arc<Runtime>,
    pub(crate) memory: LateMemory,
    answers: Mutex<Answers>,
}

impl Respondent {
    /// Has the PE's threads answer from now on, for as long as the result lasts.
    pub fn start(
        file: &SharedFile,
        runtime: &Arc<Runtime>,
        regions: &RegionTable,
    ) -> Result<Arc<Self>> {
        let job = runtime.network.as_ref().map(|network| network.job());
        let respondent = Arc::new(Self {
            table: StatusTable::join(file, runtime.locality(), job)?,
            runtime: runtime.clone(),
            memory: LateMemory::default(),
            answers: Mutex::default(),
        });
        let [server, looker] = [(); 2].map(|()| Arc::downgrade(&respondent));
        let serve = move |message: &mut [u8]| server.upgrade()?.table.serve(message);
        regions.set(RegionId::STATUS, MessageRegion::of(serve));
        let look = move |activity| _ = looker.upgrade().map(|respondent| respondent.look(activity));
        runtime.agent.waiter.on_look(Box::new(look));
        Ok(respondent)
    }

    fn own(&self) -> &Entry {
        self.table.entry(self.runtime.locality().index())
    }

    /// Notes that the program has exited. The process may stay, to serve other nodes.
    pub fn set_exited(&self) {
        self.own().has_exited.store(1, Relaxed);
    }

    /// Called now and then by a thread that has nothing else to do.
    fn look(self: Arc<Self>, activity: Activity) {
        thread_local!(static IS_LOOKING: Cell<bool> = const { Cell::new(false) });
        // What follows may wait too.
        if IS_LOOKING.replace(true) {
            return;
        }
        self.answer(activity);
        self.begin_survey_if_asked();
        if let Some(inspector) =
            self.runtime.inspector.as_ref().filter(|_| activity == Activity::Waits)
            && inspector.is_deadlocked(self.runtime.agent.waiter.moves())
        {
            let report = self.survey(activity);
            inspector.report_mistake(format_args!("deadlock: every PE is waiting{report}"));
        }
        IS_LOOKING.set(false);
    }

    /// Asks every PE of the job, and returns the report. The calling thread is doing this `activity`.
    pub fn survey(&self, activity: Activity) -> String {
        self.table.survey(self.runtime.network.as_ref(), || self.answer(activity))
    }

    fn begin_survey_if_asked(self: &Arc<Self>) {
        let [asked, begun, _] = &self.table.head().surveys;
        let number = asked.load(Relaxed);
        if begun.load(Relaxed) < number && begun.fetch_max(number, Relaxed) < number {
            let respondent = self.clone();
            let _ = LibraryThread::Survey.start(move || {
                let head = respondent.table.head();
                head.set_text(&respondent.survey(Activity::Serves));
                head.surveys[2].fetch_max(number, Release);
            });
        }
    }

    /// Answers the latest question for the calling thread, unless it has done so.
    pub fn answer(&self, activity: Activity) {
        thread_local!(static ANSWERED: Cell<u32> = const { Cell::new(0) });
        let question = self.table.head().question.load(Relaxed);
        if activity == Activity::Serves || ANSWERED.replace(question) == question || question == 0 {
            return;
        }
        self.own().answering.fetch_add(1, Relaxed);
        with_enough_stack(|| {
            let name = |bytes: Bytes<Read>| match self.memory.is_set() {
                true => self.memory.get().name(bytes.start().addr(), bytes.len()),
                false => "a word".into(),
            };
            let wait = (activity != Activity::RunsQueues).then(|| describe_wait(activity, &name));
            let pending_work = wait.is_none().then(|| self.runtime.agent.describe(&name));
            let mut answers = lock(&self.answers);
            if answers.question != question {
                *answers = Answers { question, ..Answers::default() };
            }
            answers.waits.extend(wait);
            answers.pending_work.extend(pending_work);
            self.publish(&mut answers);
        });
        self.own().answering.fetch_sub(1, Release);
    }

    fn publish(&self, Answers { question, waits, pending_work }: &mut Answers) {
        /// The most threads of a PE that are listed.
        const THREADS: usize = 3;
        waits.sort();
        waits.dedup();
        let (call, mut detail) = waits.first().cloned().unwrap_or_default();
        for (call, its_detail) in waits.iter().take(THREADS).skip(1) {
            detail += &format!("; and in another thread, {call}{its_detail}");
        }
        detail.extend(self.runtime.inspector.as_ref().map(|inspector| inspector.held_locks()));
        // A file's name may hold anything.
        let [call, detail] =
            [call, detail + pending_work].map(|text| text.replace(char::is_control, " "));
        self.own().set_text(&format!("{call}\t{detail}"));
        self.own().question.store(*question, Release);
    }
}

/// The call that this thread waits in, and what it waits for.
fn describe_wait(activity: Activity, name: subject::Namer) -> (String, String) {
    let (routine, detail) = subject::current(name).unwrap_or_default();
    let call = Site::current().filter(|site| !site.place.is_empty()).map_or_else(
        || {
            let (found, place) = (CodeReader::get().current_call)();
            let known = [Site::current().map_or("", |site| site.routine), routine];
            let routine = known.into_iter().find(|name| !name.is_empty()).or(found.as_deref());
            let at = if place.is_empty() { "" } else { " at " };
            format!("{}{at}{place}", routine.unwrap_or("the library"))
        },
        Site::to_string,
    );
    let verb = if activity == Activity::Tests { "keeps calling" } else { "waits in" };
    (format!("{verb} {call}"), detail)
}
