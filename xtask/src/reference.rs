//! The manual pages of the C extensions. Each has its prototypes from the API table, and its rules and its example from `docs/reference`.

use crate::root;
use anyhow::{Context, Result, ensure};
use farside_shmem_table::Prototype;
use std::collections::BTreeMap;
use std::fmt::Write;
use std::fs;

/// A page's first line lists parts of routines' names. A routine is on the first page that has a part of its name.
pub const PAGES: [&str; 10] = [
    "shmemx_mailbox",
    "shmemx_uniqueid",
    "shmemx_heap",
    "shmemx_region",
    "shmemx_cuda",
    "shmemx_half",
    "shmemx_plan",
    "shmemx_strided_nbi",
    "shmemx_nonblocking",
    "shmemx_other",
];

/// Text that roff shows as it is.
fn verbatim(text: &str) -> String {
    let escape = |line: &str| line.replace('\\', "\\e").replace('-', "\\-").replace('\'', "\\(aq");
    text.lines().map(|line| format!("\\&{}\n", escape(line))).collect()
}

/// The prototypes, with those that exist for the same types together.
fn synopsis(prototypes: &[Prototype]) -> Result<String> {
    let (mut types, mut groups) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::<_, Vec<_>>::new());
    for prototype in prototypes {
        types.entry(&prototype.pattern).or_default().extend(prototype.type_name);
    }
    types.into_iter().for_each(|(pattern, types)| groups.entry(types).or_default().push(pattern));
    let mut text = String::from(".SH SYNOPSIS\n.ad l\n.nh\n.B #include <shmemx.h>\n");
    for (types, patterns) in groups {
        if !types.is_empty() {
            writeln!(text, ".PP\nWith TYPENAME one of {}:", types.join(", "))?;
        }
        for pattern in patterns {
            write!(text, ".HP\n{}", verbatim(&format!("{pattern};")))?;
        }
    }
    Ok(text + ".PP\n")
}

/// The files of `share/man/man3`, by name. Each untyped or generic name of a routine leads to its page.
pub fn pages() -> Result<BTreeMap<String, String>> {
    let (mut files, mut prototypes) = (BTreeMap::new(), farside_shmem_table::extensions());
    for page in PAGES {
        let read = |end| fs::read_to_string(root().join(format!("docs/reference/{page}.{end}")));
        let template = read("3")?;
        let (first, rules) = template.split_once('\n').context("the page is empty")?;
        let parts = first.strip_prefix(".\\\" Routines: ").context("the page lists no routines")?;
        let is_here =
            |found: &mut Prototype| parts.split(' ').any(|part| found.name.contains(part));
        let own: Vec<_> = prototypes.extract_if(.., is_here).collect();
        for name in own.iter().filter_map(|prototype| prototype.short_name.as_ref()) {
            files.insert(format!("{name}.3"), format!(".so man3/{page}.3\n"));
        }
        let head = format!(".TH {page} 3 \"\" \"Farside {}\"", env!("CARGO_PKG_VERSION"));
        let (rules, example) =
            (rules.replace("@SYNOPSIS@\n", &synopsis(&own)?), verbatim(&read("c")?));
        let tail = ".SH SEE ALSO\n.BR oshcc (1),\n.BR oshrun (1)";
        files.insert(
            format!("{page}.3"),
            format!("{head}\n{rules}.SH EXAMPLE\n.EX\n{example}.EE\n{tail}\n"),
        );
    }
    ensure!(prototypes.is_empty(), "no page in docs/reference has {}", prototypes[0].name);
    Ok(files)
}
