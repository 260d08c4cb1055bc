//! Runs a template within limits on its work and memory.
//!
//! A template is a program from a stranger. MiniJinja counts instructions, but forty of them can
//! double a string until memory runs out. So the compiled template is rewritten to pay for the size
//! of each value that it makes, and what can multiply a size is priced beforehand.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    thread,
    time::Instant,
};

use minijinja::{
    AutoEscape, Environment, Error, ErrorKind, State, Value, filters,
    machinery::{self, Instruction, Instructions, Token, Vm},
    tests,
    value::{Rest, ValueKind},
};

use crate::units::MIB;

// Limits far above any real template.
const MAX_SOURCE_BYTES: usize = 256 << 10;
const MAX_INSTRUCTIONS: usize = 10_000_000;
pub(super) const MAX_VALUE_BYTES: usize = 8 * MIB;
const MAX_TOTAL_BYTES: usize = 256 * MIB;
const MAX_SECONDS: usize = 5;
const MAX_NESTING: usize = 32;
const MAX_TAG_TOKENS: usize = 2000;

/// What an entry of a list or map costs, beside its contents.
const ENTRY_BYTES: usize = 32;
/// The compiler recurses once for each operator and each `elif`. Only what is touched takes memory.
const STACK_BYTES: usize = 256 * MIB;

const OVER_LIMIT: &str = "it is over the limit of";
const PAY: &str = "_pay";
const PRICE_PRODUCT: &str = "_price_product";

pub(super) fn refuse(reason: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, reason.to_string())
}

fn within(amount: usize, limit: usize, what: &str) -> Result<usize, Error> {
    if amount <= limit { Ok(amount) } else { Err(over_limit(limit, what)) }
}

fn over_limit(limit: usize, what: &str) -> Error {
    refuse(format!("{OVER_LIMIT} {limit} {what}"))
}

pub(super) fn is_over_limit(error: &Error) -> bool {
    error.detail().is_some_and(|detail| detail.starts_with(OVER_LIMIT))
}

/// Renders with Python's methods on strings, lists and maps.
pub(super) fn render(mut jinja: Environment<'static>, source: &str, variables: Value) -> Result<String, Error> {
    within(source.len(), MAX_SOURCE_BYTES, "bytes of source")?;
    add_checks(&mut jinja);
    let run = move || {
        let source = prepared(source)?;
        let template = jinja.template_from_named_str("template", &source)?;
        let program = metered(&machinery::get_compiled_template(&template).instructions);
        let mut text = String::new();
        let mut output = machinery::make_string_output(&mut text);
        match Vm::new(&jinja).eval(&program, variables, &BTreeMap::new(), &mut output, AutoEscape::None) {
            Err(error) if error.kind() == ErrorKind::OutOfFuel => Err(over_limit(MAX_INSTRUCTIONS, "instructions")),
            outcome => outcome.map(|_| text),
        }
    };
    thread::scope(|scope| {
        let thread = thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, run).map_err(refuse)?;
        thread.join().unwrap_or_else(|_| Err(refuse("the template engine cannot run it")))
    })
}

fn add_checks(jinja: &mut Environment<'_>) {
    jinja.set_fuel(Some(MAX_INSTRUCTIONS as u64));
    let (spent, start) = (AtomicUsize::new(0), Instant::now());
    jinja.add_filter(PAY, move |value: Value| {
        within(start.elapsed().as_secs() as usize + 1, MAX_SECONDS, "seconds")?;
        let bytes = size(&value, 0)?;
        within(spent.fetch_add(bytes, Relaxed) + bytes, MAX_TOTAL_BYTES, "bytes in all").map(|_| value)
    });
    jinja.add_filter(PRICE_PRODUCT, |factors: Vec<Value>| {
        let is_arithmetic = factors.iter().all(Value::is_number);
        price(if is_arithmetic { &[] } else { &factors }).map(|()| factors)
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
            state.apply_filter(PAY, &[filter.call(state, &arguments)?])
        });
    }
    jinja.add_test("in", |state: &State<'_, '_>, value: &Value, container: Value| {
        tests::is_in(state, value, &state.apply_filter(PAY, &[container])?)
    });
    jinja.set_unknown_method_callback(|state, value, name, arguments| {
        price_call(name, &[std::slice::from_ref(value), arguments].concat())?;
        minijinja_contrib::pycompat::unknown_method_callback(state, value, name, arguments)
    });
    // Chat templates have no use for these, whose work is hard to bound.
    ["batch", "chain", "pprint", "slice", "zip"].into_iter().for_each(|name| jinja.remove_filter(name));
    jinja.remove_global("debug");
}

/// The source, ready to compile.
fn prepared(source: &str) -> Result<String, Error> {
    let (mut text, mut copied) = (String::new(), 0);
    let (mut previous, mut tag_tokens) = (Token::BlockEnd, 0);
    for token in machinery::tokenize(source, false, Default::default(), Default::default()) {
        let (token, span) = token?;
        let starts_tag = matches!(token, Token::BlockStart | Token::VariableStart);
        tag_tokens = within(if starts_tag { 0 } else { tag_tokens + 1 }, MAX_TAG_TOKENS, "tokens in a tag")?;
        let replacement = match (&previous, &token) {
            (Token::ParenOpen | Token::Comma, _) => None,
            // The compiler would multiply constants itself, unchecked.
            (_, Token::Mul) => Some(format!("|{PAY}*")),
            // These mark a reply for training, and do nothing else.
            (Token::BlockStart, Token::Ident(tag @ ("generation" | "endgeneration"))) => {
                Some(tag.replace("generation", "with"))
            }
            _ => None,
        };
        if let Some(replacement) = replacement {
            text.extend([&source[copied..span.start_offset as usize], &replacement]);
            copied = span.end_offset as usize;
        }
        previous = token;
    }
    Ok(text + &source[copied..])
}

fn metered<'a>(original: &Instructions<'a>) -> Instructions<'a> {
    let groups = Vec::from_iter((0..).map_while(|index| original.get(index)).map(with_checks));
    let mut starts = vec![0];
    groups.iter().for_each(|group| starts.push(starts[starts.len() - 1] + group.len() as u32));
    let mut program = Instructions::new(original.name(), original.source());
    for (group, index) in groups.into_iter().zip(0..) {
        for mut instruction in group {
            use Instruction::*;
            if let Iterate(to)
            | Jump(to)
            | JumpIfFalse(to)
            | JumpIfFalseOrPop(to)
            | JumpIfTrueOrPop(to)
            | BuildMacro(_, to, _) = &mut instruction
            {
                *to = starts.get(*to as usize).copied().unwrap_or(u32::MAX);
            }
            program.add_with_line(instruction, original.get_line(index).unwrap_or(0) as u16);
        }
    }
    program
}

fn with_checks<'a>(instruction: &Instruction<'a>) -> Vec<Instruction<'a>> {
    use Instruction::*;
    let filter = |name| ApplyFilter(name, Some(1), u8::MAX);
    let (it, pay) = (instruction.clone(), || filter(PAY));
    match it {
        EmitRaw(text) => vec![LoadConst(text.into()), pay(), Emit],
        Emit => vec![pay(), it],
        // Unpacking leaves the first entry on top.
        Mul => vec![BuildList(Some(2)), filter(PRICE_PRODUCT), UnpackList(2), Swap, it, pay()],
        // Within a list, a namespace is refused.
        SetAttr(_) => vec![Swap, BuildList(Some(1)), pay(), UnpackList(1), Swap, it],
        Add | StringConcat | Slice | BuildList(_) | BuildMap(_) => vec![it, pay()],
        ApplyFilter(..) | CallFunction(..) | CallMethod(..) | CallObject(_) => vec![it, pay()],
        // These make little, but can be slow, and paying looks at the clock.
        Eq | Ne | Lt | Lte | Gt | Gte | In | CompareAndPreserve(_) => vec![it, pay()],
        GetItem | Iterate(_) | PerformTest(..) => vec![it, pay()],
        _ => vec![it],
    }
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
