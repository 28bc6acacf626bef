//! One routine, and how a row of the table expands into routines.

use crate::types::{self, Type};

pub struct Parameter {
    /// The C type, in which `TYPE` is the routine's element type.
    pub ty: String,
    pub name: String,
}

pub struct Routine {
    pub name: String,
    /// The name, with `TYPENAME` in place of the element type's.
    pub pattern: String,
    pub returns: String,
    pub parameters: Vec<Parameter>,
    pub is_variadic: bool,
    pub element: Option<Type>,
    /// Whether it is the context form, whose first parameter is the context.
    pub takes_context: bool,
    /// The name under which C11 and C++ pick it by type.
    pub generic: Option<String>,
    /// The Rust function that does the work. It takes a `Call`, then the other arguments.
    pub body: String,
}

/// Expands a row of the table into routines, one for each type in `type_names`.
///
/// In `prototype`, `$` stands for the type's name and `TYPE` for its C type. `@` asks for two
/// forms: a plain one, and one with `ctx_` in that position that takes a context. For example,
/// `shmem_@$_p` gives `shmem_int_p` and `shmem_ctx_int_p` for `int`.
pub fn expand(prototype: &str, type_names: &str, body: &str) -> Vec<Routine> {
    let (head, list) = prototype.trim_end_matches(')').split_once('(').expect("it is a prototype");
    let Parameter { ty: returns, name: pattern } = declaration(head);
    let elements: Vec<_> = match type_names {
        "" => vec![None],
        names => types::named(names).into_iter().map(Some).collect(),
    };
    let mut routines = Vec::new();
    for takes_context in [false, true].into_iter().filter(|&ctx| !ctx || pattern.contains('@')) {
        for &element in &elements {
            let context = takes_context.then_some("shmem_ctx_t ctx");
            let listed = list.split(", ").filter(|text| !["void", "..."].contains(text));
            let form = pattern.replace('@', if takes_context { "ctx_" } else { "" });
            routines.push(Routine {
                name: form.replace('$', element.map_or("", |element| element.name)),
                pattern: form.replace('$', "TYPENAME"),
                returns: returns.clone(),
                parameters: context.into_iter().chain(listed).map(declaration).collect(),
                is_variadic: list.ends_with("..."),
                element,
                takes_context,
                generic: element
                    .filter(|element| element.c != "void" && !pattern.ends_with("_to_all"))
                    .map(|_| pattern.replace('@', "").replace("$_", "")),
                body: body.into(),
            });
        }
    }
    routines
}

fn declaration(text: &str) -> Parameter {
    let (ty, name) = text.split_at(text.rfind([' ', '*']).expect("it has a type and a name") + 1);
    Parameter { ty: ty.into(), name: name.into() }
}

impl Routine {
    /// The C declaration under `name`, without a semicolon.
    pub fn declare(&self, name: &str) -> String {
        self.typed(&self.declare_for_any_type(name))
    }

    /// The same, with `TYPE` for the element type.
    pub fn declare_for_any_type(&self, name: &str) -> String {
        let mut list: Vec<_> =
            self.parameters.iter().map(|p| format!("{}{}", p.ty, p.name)).collect();
        list.extend(self.is_variadic.then(|| "...".into()));
        let list = if list.is_empty() { "void".into() } else { list.join(", ") };
        format!("{}{name}({list})", self.returns)
    }

    /// C text with the element type in place of `TYPE`.
    pub fn typed(&self, text: &str) -> String {
        text.replace("TYPE", self.element.map_or("", |element| element.c))
    }

    /// The parameters' names, as the arguments of a call.
    pub fn arguments(&self) -> String {
        self.parameters.iter().map(|p| p.name.as_str()).collect::<Vec<_>>().join(", ")
    }

    /// Whether it passes a `long double` by value, which Rust cannot.
    pub fn is_written_in_c(&self) -> bool {
        self.element.is_some_and(|element| element.name == "longdouble")
            && (self.returns == "TYPE " || self.parameters.iter().any(|p| p.ty == "TYPE "))
    }
}
