//! Picking a routine by its element type: macros for C11, and overloads for C++.

use crate::routine::Routine;
use std::collections::{BTreeMap, HashSet};

/// For each generic name, one routine for each form and each type that a compiler can tell apart.
fn generic_groups<'a>(routines: &[&'a Routine]) -> BTreeMap<&'a str, Vec<&'a Routine>> {
    let (mut generic_groups, mut seen) = (BTreeMap::<_, Vec<_>>::new(), HashSet::new());
    for &routine in routines {
        if let (Some(generic), Some(element)) = (routine.generic.as_deref(), routine.element)
            && seen.insert((generic, routine.takes_context, element.fundamental))
        {
            generic_groups.entry(generic).or_default().push(routine);
        }
    }
    generic_groups
}

pub fn macros(routines: &[&Routine]) -> String {
    let mut text = String::new();
    for (generic, group) in generic_groups(routines) {
        let choices = |takes_context| -> String {
            let choice = |routine: &&Routine| {
                // Old programs mark their flags volatile, and a source may be const.
                let choice =
                    routine.typed("TYPE *: NAME, const TYPE *: NAME, volatile TYPE *: NAME");
                format!(", \\\n    {}", choice.replace("NAME", &routine.name))
            };
            group.iter().filter(|r| r.takes_context == takes_context).map(choice).collect()
        };
        let (plain, with_context) = (choices(false), choices(true));
        let selection = if ["team", "plan"].contains(&&*group[0].parameters[0].name) {
            format!("FARSIDE_SECOND(__VA_ARGS__, 0){plain}")
        } else if with_context.is_empty() {
            format!("FARSIDE_FIRST(__VA_ARGS__, 0){plain}")
        } else {
            format!(
                "FARSIDE_FIRST(__VA_ARGS__, 0), \\\n  shmem_ctx_t: _Generic(FARSIDE_SECOND(__VA_ARGS__, 0)\
                 {with_context}, \\\n    default: FARSIDE_NO_SUCH_TYPE){plain}"
            )
        };
        text += &format!("#define {generic}(...) _Generic({selection})(__VA_ARGS__)\n");
    }
    text
}

/// What stream 0 means depends on a file's options, so each file has its own overloads of the routines on streams.
fn linkage_of(routine: &Routine) -> &'static str {
    if routine.name.ends_with("_on_stream") { "static " } else { "" }
}

pub fn overloads(routines: &[&Routine]) -> String {
    let declared: HashSet<_> =
        routines.iter().map(|routine| routine.declare(&routine.name)).collect();
    let mut text = String::new();
    for (generic, group) in generic_groups(routines) {
        // A few generic names are also the names of old routines for `long`.
        for routine in group.iter().filter(|routine| !declared.contains(&routine.declare(generic)))
        {
            let (head, name) = (routine.declare(generic), &routine.name);
            let linkage = linkage_of(routine);
            text +=
                &format!("{linkage}inline {head} {{ return {name}({}); }}\n", routine.arguments());
        }
    }
    for routine in routines {
        for name in [&routine.name].into_iter().chain(&routine.generic) {
            text.extend(for_std_complex(routine, name));
        }
    }
    text
}

/// An overload for `std::complex`, which has the layout of C's complex types. It is a template so
/// that the header need not include `<complex>`.
fn for_std_complex(routine: &Routine, name: &str) -> Option<String> {
    let element = routine.element?;
    let class = match element.name {
        "complexd" => "farside_complex<double>",
        "complexf" => "farside_complex<float>",
        _ => return None,
    };
    let arguments = routine.parameters.iter().map(|p| {
        if p.ty.contains("TYPE") {
            format!("reinterpret_cast<{}>({})", routine.typed(&p.ty), p.name)
        } else {
            p.name.clone()
        }
    });
    let arguments = arguments.collect::<Vec<_>>().join(", ");
    let head = routine.declare(name).replace(element.c, class);
    let body = format!(
        "FARSIDE_IS_COMPLEX({class}, {}); return {}({arguments});",
        element.c, routine.name
    );
    let linkage = linkage_of(routine);
    Some(format!(
        "template <template <class> class farside_complex> {linkage}{head} {{ {body} }}\n"
    ))
}
