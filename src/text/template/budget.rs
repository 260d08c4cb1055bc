//! The limits on a template's work and memory.
//!
//! A template is a program from a stranger. MiniJinja counts instructions, but forty of them can double a string
//! until memory runs out. So its source is rewritten to pay, through the filters here, for the size of each value
//! that it makes, and what can multiply a size is priced beforehand.

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

use minijinja::{
    Environment, Error, ErrorKind, State, Value, context, filters, tests,
    value::{Rest, ValueKind},
};

use crate::units::MIB;

// Limits far above any real template.
const MAX_INSTRUCTIONS: usize = 10_000_000;
pub(in crate::text) const MAX_VALUE_BYTES: usize = 8 * MIB;
const MAX_TOTAL_BYTES: usize = 256 * MIB;
const MAX_SECONDS: usize = 5;
const MAX_NESTING: usize = 32;
/// In MiniJinja's units, of which a macro's call takes six. So much fits the stack of any thread.
const MAX_RECURSION: usize = 200;

/// What an entry of a list or map costs, beside its contents.
const ENTRY_BYTES: usize = 32;

const OVER_LIMIT: &str = "it is over the limit of";

/// Pays for a value.
pub(super) const PAY: &str = "_pay";
/// Pays for a value that goes into a namespace.
pub(super) const STORE: &str = "_store";
/// Pays for so many bytes of the template's own text, and gives no text.
pub(super) const TEXT: &str = "_text";
/// Only looks at the clock.
pub(super) const TICK: &str = "_tick";
/// Multiplies, if the product is not too large.
pub(super) const TIMES: &str = "_times";

thread_local! {
    // Renders share an environment, but each stays on its thread.
    static DEADLINE: Cell<Instant> = Cell::new(Instant::now());
    static SPENT_BYTES: Cell<usize> = const { Cell::new(0) };
}

pub(super) fn refuse(reason: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, reason.to_string())
}

pub(super) fn within(amount: usize, limit: usize, what: &str) -> Result<usize, Error> {
    if amount <= limit { Ok(amount) } else { Err(over_limit(limit, what)) }
}

fn over_limit(limit: usize, what: &str) -> Error {
    refuse(format!("{OVER_LIMIT} {limit} {what}"))
}

pub(in crate::text) fn is_over_limit(error: &Error) -> bool {
    error.detail().is_some_and(|detail| detail.starts_with(OVER_LIMIT))
}

/// Runs `render` on a fresh budget.
pub(super) fn spend(render: impl FnOnce() -> Result<String, Error>) -> Result<String, Error> {
    DEADLINE.set(Instant::now() + Duration::from_secs(MAX_SECONDS as u64));
    SPENT_BYTES.set(0);
    render().map_err(|error| match error.kind() {
        ErrorKind::OutOfFuel => over_limit(MAX_INSTRUCTIONS, "instructions"),
        _ => error,
    })
}

fn charge(bytes: usize) -> Result<(), Error> {
    if Instant::now() > DEADLINE.get() {
        return Err(over_limit(MAX_SECONDS, "seconds"));
    }
    SPENT_BYTES.set(within(SPENT_BYTES.get().saturating_add(bytes), MAX_TOTAL_BYTES, "bytes in all")?);
    Ok(())
}

fn pay(value: Value) -> Result<Value, Error> {
    charge(size(&value, 0)?)?;
    // A lazy slice of a lazy slice, and so on, would at last overflow the stack.
    Ok(if value.kind() == ValueKind::Iterable { value.try_iter()?.collect() } else { value })
}

/// Also adds Python's methods on strings, lists and maps.
pub(super) fn add_checks(jinja: &mut Environment<'_>) {
    jinja.set_fuel(Some(MAX_INSTRUCTIONS as u64));
    jinja.set_recursion_limit(MAX_RECURSION);
    jinja.set_formatter(|output, state, value| {
        charge(size(value, 0)?)?;
        minijinja::escape_formatter(output, state, value)
    });
    jinja.add_filter(PAY, pay);
    jinja.add_filter(STORE, |value: Value| charge(size(&value, 1)?).map(|()| value));
    jinja.add_filter(TEXT, |bytes: usize| charge(bytes).map(|()| ""));
    jinja.add_filter(TICK, |value: Value| charge(0).map(|()| value));
    jinja.add_filter(TIMES, |state: &State<'_, '_>, left: Value, right: Value| {
        if !(left.is_number() && right.is_number()) {
            price(&[left.clone(), right.clone()])?;
        }
        pay(state.env().compile_expression("left * right")?.eval(context! { left, right })?)
    });
    // `map` and `select` call these once for each entry, all within one instruction.
    let multipliers = [
        ("replace", Value::from_function(filters::replace)),
        ("join", Value::from_function(filters::join)),
        ("indent", Value::from_function(filters::indent)),
        ("format", Value::from_function(filters::format)),
    ];
    for (name, filter) in multipliers {
        jinja.add_filter(name, move |state: &State<'_, '_>, arguments: Rest<Value>| {
            price_call(name, &arguments)?;
            pay(filter.call(state, &arguments)?)
        });
    }
    jinja.add_test("in", |state: &State<'_, '_>, value: &Value, container: Value| {
        tests::is_in(state, value, &pay(container)?)
    });
    jinja.set_unknown_method_callback(|state, value, name, arguments| {
        price_call(name, &[std::slice::from_ref(value), arguments].concat())?;
        pay(minijinja_contrib::pycompat::unknown_method_callback(state, value, name, arguments)?)
    });
    // Chat templates have no use for these, whose work is hard to bound.
    ["batch", "chain", "pprint", "slice", "zip"].into_iter().for_each(|name| jinja.remove_filter(name));
    jinja.remove_global("debug");
}

/// About the bytes that `value` takes once it is written out.
fn size(value: &Value, depth: usize) -> Result<usize, Error> {
    within(depth, MAX_NESTING, "levels of nesting")?;
    let mut bytes = value.as_str().map_or(0, str::len);
    if let Some(object) = value.as_object() {
        // It can change after it was paid for, and come to hold itself.
        if depth > 0 && object.type_name().ends_with("Namespace") {
            return Err(refuse("it puts a namespace into another value"));
        }
        for entry in value.try_iter().into_iter().flatten() {
            let held = if value.kind() == ValueKind::Map { size(&value.get_item(&entry)?, depth + 1)? } else { 0 };
            bytes = within_value(bytes + ENTRY_BYTES + size(&entry, depth + 1)? + held)?;
        }
    }
    within_value(bytes)
}

fn within_value(bytes: usize) -> Result<usize, Error> {
    within(bytes, MAX_VALUE_BYTES, "bytes in one value")
}

/// Refuses a call whose result could be too large. The first argument is what it applies to.
fn price_call(name: &str, arguments: &[Value]) -> Result<(), Error> {
    let text = |index: usize| arguments.get(index).map(Value::to_string).unwrap_or_default();
    let entries = |index: usize| arguments.get(index).and_then(|it| it.try_iter().ok()).map_or(1, Iterator::count);
    match name {
        "replace" => price(&[text(0).matches(&text(1)).count().into(), text(2).len().into()]),
        "join" => price(&[entries(0).into(), entries(1).into()]),
        "indent" => price(arguments),
        "format" => {
            let format = text(0);
            let widths = format.split(|it: char| !it.is_ascii_digit()).filter_map(|digits| digits.parse().ok());
            let longest = widths.chain((1..arguments.len()).map(|index| text(index).len())).max();
            price(&[format.matches(['{', '%']).count().into(), longest.unwrap_or(0).into()])
        }
        _ => Ok(()),
    }
}

/// Refuses factors whose product is too large: numbers as they are, and other values by their size.
fn price(factors: &[Value]) -> Result<(), Error> {
    let mut product = 1usize;
    for factor in factors {
        let width = factor.get_attr("width").ok().filter(|_| factor.is_kwargs());
        let amount = width.as_ref().unwrap_or(factor).as_usize().map_or_else(|| size(factor, 0), Ok)?;
        product = product.saturating_mul(amount.max(1));
    }
    within_value(product).map(drop)
}
