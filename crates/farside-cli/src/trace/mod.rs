//! Turning the PEs' logs into a timeline and a report.

mod causes;
mod recording;
mod report;
mod timeline;

use anyhow::{Context, Result};
use farside_core::api::{is_log, say};
use recording::Recording;
use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

const TIMELINE: &str = "trace.json";
const REPORT: &str = "report.html";

fn logs_in(directory: &Path) -> Result<Vec<PathBuf>> {
    let entries =
        fs::read_dir(directory).with_context(|| format!("cannot read {}", directory.display()))?;
    Ok(entries.flatten().map(|entry| entry.path()).filter(|path| is_log(path)).collect())
}

/// Readies `directory` for a job's logs, and returns its absolute path.
pub fn prepare(directory: &Path) -> Result<PathBuf> {
    let ready = || {
        fs::create_dir_all(directory)?;
        logs_in(directory)?.iter().try_for_each(fs::remove_file)?;
        for name in [TIMELINE, REPORT] {
            let _ = fs::remove_file(directory.join(name));
        }
        anyhow::Ok(std::path::absolute(directory)?)
    };
    ready().with_context(|| format!("cannot write a trace in {}", directory.display()))
}

/// Replaces the logs in `directory` by the timeline and the report.
pub fn finish(directory: &Path) -> Result<()> {
    let logs = logs_in(directory)?;
    let recording =
        Recording::read(&logs).with_context(|| format!("no trace in {}", directory.display()))?;
    let causes = causes::find(&recording.calls);
    let write = |name, content: &dyn Fn(&mut dyn Write) -> std::io::Result<()>| {
        let path = directory.join(name);
        let written = File::create(&path)
            .map(BufWriter::new)
            .and_then(|mut file| content(&mut file).and_then(|()| file.flush()));
        written.with_context(|| format!("cannot write {}", path.display())).map(|()| path)
    };
    let timeline = write(TIMELINE, &|file| timeline::write(file, &recording, &causes))?;
    let report = write(REPORT, &|file| report::write(file, &recording, &causes))?;
    // Keep the logs if some are missing, since the rest may still be on their way from other
    // machines.
    if recording.logs.len() == recording.pes {
        recording.logs.iter().try_for_each(fs::remove_file)?;
    }
    say(format_args!("farside: wrote {} and {}", report.display(), timeline.display()));
    for notice in recording.notices() {
        say(format_args!("farside: {notice}"));
    }
    Ok(())
}
