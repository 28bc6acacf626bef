//! The HTML report: a single page that has no scripts and loads no other files.

use super::causes::Cause;
use super::recording::{Recording, TracedSite};
use html_escape::encode_safe as text;
use std::io::{Result, Write};
use std::time::Duration;

/// With more columns than this, a cell shows its figure only as a tooltip.
const MAX_LABELLED_COLUMNS: usize = 8;
/// The most rows in a list.
const MAX_ROWS: usize = 40;

fn bytes(count: u64) -> String {
    humansize::format_size(count, humansize::BINARY.decimal_places(1))
}

fn time(nanoseconds: u64) -> String {
    format!("{:.1?}", Duration::from_nanos(nanoseconds))
}

struct Page<'a> {
    file: &'a mut dyn Write,
    recording: &'a Recording,
    /// What each group of PEs is called.
    groups: Vec<String>,
}

pub fn write(file: &mut dyn Write, recording: &Recording, causes: &[Cause]) -> Result<()> {
    let (pes, size, command) = (recording.pes, recording.group_size(), text(&recording.command));
    write!(
        file,
        "<!doctype html>\n<html lang=en>\n<meta charset=utf-8>\n\
         <meta name=viewport content=\"width=device-width, initial-scale=1\">\n\
         <meta http-equiv=Content-Security-Policy content=\"default-src 'none'; style-src 'unsafe-inline'\">\n\
         <title>Farside trace: {command}</title>\n<style>\n{}</style>\n<h1>Farside trace</h1>\n\
         <p><code>{command}</code> on {pes} PE{}, for {}. Open <code>{}</code> in Perfetto for the timeline.</p>\n",
        include_str!("report.css"),
        if pes == 1 { "" } else { "s" },
        time(recording.end - recording.start),
        super::TIMELINE,
    )?;
    recording
        .notices()
        .iter()
        .try_for_each(|notice| writeln!(file, "<p class=notice>{notice}</p>"))?;
    let name = |first: usize| match (first + size).min(pes) - 1 {
        last if last == first => first.to_string(),
        last => format!("{first}–{last}"),
    };
    writeln!(file, "<main>")?;
    let mut page = Page { file, recording, groups: (0..pes).step_by(size).map(name).collect() };
    page.unfinished()?;
    page.start("traffic", "Traffic", "Bytes from the row's PE to the column's, by puts, gets, atomics and collectives other than reductions.")?;
    page.matrix("from \\ to", &recording.traffic, bytes)?;
    page.waits(causes)?;
    page.blocked()?;
    page.sizes()?;
    writeln!(file, "</main>\n</html>")
}

fn site_heading(site: &TracedSite) -> String {
    format!("<th class=site scope=row>{} <small>{}</small>", text(&site.0), text(&site.1))
}

impl Page<'_> {
    fn start(&mut self, id: &str, title: &str, meaning: &str) -> Result<()> {
        let class = if self.groups.len() > MAX_LABELLED_COLUMNS { "dense" } else { "roomy" };
        writeln!(
            self.file,
            "<section id={id} class={class}><h2>{title}</h2><p>{meaning}</p><table>"
        )
    }

    fn end(&mut self) -> Result<()> {
        writeln!(self.file, "</table></section>")
    }

    fn heading(&mut self, first: &str) -> Result<()> {
        let columns: String =
            self.groups.iter().map(|group| format!("<th class=pe scope=col>PE {group}")).collect();
        writeln!(self.file, "<tr>{first}{columns}")
    }

    fn cells(&mut self, figures: &[u64], most: u64, show: fn(u64) -> String) -> Result<()> {
        for &figure in figures {
            // The square root keeps small figures visible beside large ones.
            let heat = (figure as f64 / most.max(1) as f64).sqrt() * 100.0;
            let shown = show(figure);
            let label =
                if figure == 0 || self.groups.len() > MAX_LABELLED_COLUMNS { "" } else { &shown };
            let dark = if heat > 60.0 { " dark" } else { "" };
            write!(
                self.file,
                "<td class=\"heat{dark}\" style=--heat:{heat:.0}% title=\"{shown}\">{label}"
            )?;
        }
        writeln!(self.file)
    }

    fn matrix(&mut self, corner: &str, rows: &[Vec<u64>], show: fn(u64) -> String) -> Result<()> {
        self.heading(&format!("<th>{corner}"))?;
        let most = rows.iter().flatten().copied().max().unwrap_or(0);
        for (group, row) in rows.iter().enumerate() {
            write!(self.file, "<tr><th class=pe scope=row>PE {}", self.groups[group])?;
            self.cells(row, most, show)?;
        }
        self.end()
    }

    fn unfinished(&mut self) -> Result<()> {
        let recording = self.recording;
        let mut calls: Vec<_> = recording.calls.iter().filter(|call| call.event.end == 0).collect();
        if calls.is_empty() {
            return Ok(());
        }
        calls.sort_by_key(|call| call.pe);
        let meaning = format!(
            "The job ended during {} of its calls. Their time is in no total.",
            calls.len()
        );
        self.start("unfinished", "Calls that did not return", &meaning)?;
        for call in calls.iter().take(MAX_ROWS) {
            let since = time(call.event.start.saturating_sub(recording.start));
            writeln!(
                self.file,
                "<tr><td>PE {}{}<td>from {since} on",
                call.pe,
                site_heading(&call.site)
            )?;
        }
        self.end()
    }

    fn waits(&mut self, causes: &[Cause]) -> Result<()> {
        let recording = self.recording;
        let mut rows = vec![vec![0; self.groups.len()]; self.groups.len()];
        for cause in causes {
            let (waker, waiter) = (&recording.calls[cause.waker], &recording.calls[cause.waiter]);
            rows[recording.group(waiter.pe)][recording.group(waker.pe)] += waiter.event.blocked;
        }
        let meaning = "Time that the row's PE was blocked until the column's signalled it, passed it a lock, or was \
                       the last to enter a collective. It counts the events in the timeline.";
        self.start("waits", "Who waits for whom", meaning)?;
        self.matrix("waits \\ for", &rows, time)
    }

    fn blocked(&mut self) -> Result<()> {
        let mut sites: Vec<_> = self.recording.sites.iter().collect();
        sites.sort_by_key(|(_, totals)| {
            std::cmp::Reverse((totals.blocked.iter().sum::<u64>(), totals.time))
        });
        let sum = |group: usize| sites.iter().map(|(_, totals)| totals.blocked[group]).sum();
        let sums: Vec<u64> = (0..self.groups.len()).map(sum).collect();
        let most = sums.iter().copied().max().unwrap_or(0);
        let listed = if sites.len() > MAX_ROWS {
            format!(" The first {MAX_ROWS} of {} are listed.", sites.len())
        } else {
            String::new()
        };
        self.start(
            "blocked",
            "Time blocked",
            &format!("For each routine and place, and each PE.{listed}"),
        )?;
        self.heading("<th class=site>Routine<th>Calls<th>Time inside")?;
        let (calls, inside) = sites
            .iter()
            .fold((0, 0), |sum, (_, totals)| (sum.0 + totals.calls, sum.1 + totals.time));
        write!(
            self.file,
            "<tr><th class=site scope=row><b>All</b><td>{calls}<td>{}",
            time(inside)
        )?;
        self.cells(&sums, most, time)?;
        for (site, totals) in sites.iter().take(MAX_ROWS) {
            write!(
                self.file,
                "<tr>{}<td>{}<td>{}",
                site_heading(site),
                totals.calls,
                time(totals.time)
            )?;
            self.cells(&totals.blocked, most, time)?;
        }
        self.end()
    }

    fn sizes(&mut self) -> Result<()> {
        let sizes = self.recording.sizes;
        let most = sizes.into_iter().max().unwrap_or(0);
        self.start(
            "sizes",
            "Message sizes",
            if most == 0 { "There were none." } else { "How many messages had each size." },
        )?;
        for (class, count) in sizes.into_iter().enumerate().filter(|(_, count)| *count > 0) {
            let (limit, width) = (bytes(1 << class), count as f64 / most as f64 * 100.0);
            writeln!(
                self.file,
                "<tr><th scope=row>up to {limit}<td>{count}<td class=bar><div style=width:{width:.1}%></div>"
            )?;
        }
        self.end()
    }
}
