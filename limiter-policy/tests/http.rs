//! The HTTP sections: what they mean, what `check` says of them, and how a fault is named.

use std::fs;
use std::path::Path;

use limiter_policy::{Lists, Policy};

fn parse(text: &str) -> Result<Policy, String> {
    Policy::parse(text, Path::new("limiter.toml")).map_err(|error| error.to_string())
}

fn rule(keys: &str) -> String {
    format!("[[http]]\nname = 'r'\nrate = '5/min'\nburst = 5\n{keys}\n")
}

fn proxy(upstream: &str) -> String {
    format!("[proxy]\nlisten = '0.0.0.0:8080'\nupstream = '{upstream}'\n")
}

#[test]
fn a_fault_names_its_cause() {
    for (text, cause) in [
        (rule("pass_rate = '1/s'"), "without a challenge"),
        (rule("action = 'drop'"), "challenge"),
        (
            rule("action = 'challenge'\npass_rate = '1MB/s'"),
            "not count bytes",
        ),
        (rule("action = 'challenge'\npass_for = '31d'"), "1s to 30d"),
        (rule("action = 'challenge'\ndifficulty = 25"), "24"),
        (
            "http = [{ name = 'r', rate = '0/s', action = 'challenge' }]".to_owned(),
            "only a token bucket",
        ),
        (rule("paths = ['login']"), "start it with `/`"),
        (rule("paths = ['/a?b=1']"), "only the path is matched"),
        (rule("paths = ['/users/{id}']"), "write `*`"),
        (rule("paths = ['/api/.*']"), "write `*`"),
        (rule("paths = []"), "would match nothing"),
        (rule("hosts = ['https://shop.example']"), "is not a host"),
        (rule("methods = ['GET, POST']"), "list each by itself"),
        (rule("per = 'ip'"), "\"address\""),
        (rule("per = 'header:a b'"), "header:NAME"),
        (rule("keys = { 'header:k' = ['@pro'] }"), "unknown list"),
        (rule("keys = { 'header:k' = ['key'] }"), "with an `@`"),
        (rule("per = 'json:email'"), "not a JSON pointer"),
        (rule("per = 'jwt:sub'"), "there is no [jwt]"),
        (rule("per = []"), "`per` is empty"),
        (rule("per = ['path', 'total']"), "combines with nothing"),
        (rule("per = ['path', 'PATH']"), "twice"),
        (
            rule("per = ['address', 'subnet']"),
            "both by address and by subnet",
        ),
        (rule("without_key = 'skip'"), "without a key"),
        (rule("per = 'form:a'\nmax_key_body = '11MB'"), "to 10MB"),
        (rule("query = {}"), "1 to 32 names"),
        (rule("headers = { 'a b' = 'c' }"), "cannot be a name"),
        (
            rule("per = 'form:a'\n[decide]\nlisten = '127.0.0.1:1'"),
            "never sees",
        ),
        ("[jwt]\nissuer = 'a'".into(), "no keys"),
        ("jwt.jwks_file = 'https://id.example'".into(), "not a URL"),
        (rule("costs = { '/a' = 6 }"), "could never be admitted"),
        (rule("costs = { '/a' = 2, '/A/' = 3 }"), "two costs"),
        (rule("algorithm = 'sliding-log'"), "takes no `burst`"),
        (rule("concurrent = 0"), "from 1 to 100"),
        (
            rule("concurrent = 2\naction = 'challenge'"),
            "a rule of its own",
        ),
        (
            rule("concurrent = 2\n[decide]\nlisten = '127.0.0.1:1'"),
            "never sees",
        ),
        (
            "http = [{ name = 'r', concurrent = 2, burst = 2 }]".into(),
            "without a `rate`",
        ),
        (
            "http = [{ name = 'r', rate = '5/2months' }]".into(),
            "one month",
        ),
        (rule("cost_header = 'x used'"), "not the name of a header"),
        (
            rule("cost_header = 'Content-Length'"),
            "must reach the client",
        ),
        (rule("status = 200"), "from 400 to 599"),
        (rule("message = ''"), "plain text"),
        (
            rule("count_status = [401]\n[decide]\nlisten = '127.0.0.1:1'"),
            "never sees",
        ),
        (
            "http = [{ name = 'r', rate = '1Mbit/s', burst = '1MB' }]".into(),
            "not bytes",
        ),
        (
            "http = [{ name = 'r', rate = '10001/h', algorithm = 'sliding-log' }]".into(),
            "at most 10,000",
        ),
        (
            "client_address = 'x forwarded for'".into(),
            "not a header's name",
        ),
        (proxy("https://app"), "no TLS"),
        (proxy("http://app/api"), "leave out the path"),
        (proxy("http://localhost:8080"), "to itself"),
        (proxy("app") + "max_body = 10", "with a unit"),
    ] {
        let error = parse(&text).unwrap_err();
        assert!(error.contains(cause), "{text}\n{error}");
    }
}

#[test]
fn an_upstream_may_be_written_loosely() {
    for (written, address) in [
        ("HTTP://App/", "http://app:80"),
        ("http://[::1]", "http://[::1]:80"),
        ("127.0.0.1:3000", "http://127.0.0.1:3000"),
        (" unix:/run/App.sock", "unix:/run/App.sock"),
    ] {
        assert_eq!(
            parse(&proxy(written))
                .unwrap()
                .proxy
                .clone()
                .unwrap()
                .upstream
                .to_string(),
            address
        );
    }
}

#[test]
fn a_bad_listener_or_certificate_entry_is_named() {
    let long = format!("listen = 'unix:/{}'", "x".repeat(107));
    let many = format!("listen = {:?}", ["[::1]:1"; 17]);
    for (keys, cause) in [
        ("listen = []", "`listen` is empty"),
        ("listen = 'unix:proxy.sock'", "not the absolute path"),
        (&long, "107 bytes"),
        (&many, "the most is 16"),
        (
            "listen = ['[::1]:1', 'unix:///run/app.sock']",
            "forward requests to itself",
        ),
        (
            "listen = '[::1]:1'\ntls = [{ cert_file = 'a' }]",
            "has no `key_file`",
        ),
        (
            "listen = 'unix:/a'\ntls = { cert_file = 'a', key_file = 'b' }",
            "for TCP listeners",
        ),
        (
            "listen = '[::1]:1'\nmin_body_rate = '5/s'",
            "not a rate in bytes",
        ),
    ] {
        let text = format!("[proxy]\nupstream = 'unix:/run/app.sock'\n{keys}");
        let error = parse(&text).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_rule_is_said_in_words() {
    let policy = parse(&rule(
        "methods = ['post']\npaths = ['/Login/']\ncount_status = [401, 403]",
    ))
    .unwrap();
    let summary = &policy.summaries(10)[0];
    assert_eq!(
        summary.words,
        "Each address may send 5 requests at once, then 5 a minute, counting POST requests for /login \
         that are answered 401 or 403; the excess gets a 429."
    );
    assert_eq!(
        summary.worst_instant,
        "50 requests at once, from 10 addresses, then 50 a minute."
    );
}

#[test]
fn quotas_are_said_in_words() {
    for (keys, words) in [
        ("concurrent = 2", "may have 2 requests in flight, counting"),
        (
            "concurrent = 1\nrate = '5/s'\nburst = 9",
            "have 1 request in flight and send 9 requests at once",
        ),
        (
            "rate = '1000/month'",
            "1,000 a month, in calendar months of UTC",
        ),
        (
            "rate = '9/month'\ncost_header = 'X-Used'",
            "response's x-used header or trailer",
        ),
    ] {
        let policy = parse(&format!("[[http]]\nname = 'r'\n{keys}")).unwrap();
        let said = &policy.summaries(10)[0].words;
        assert!(said.contains(words), "{said}");
    }
}

#[test]
fn what_is_probably_not_meant_is_warned_of() {
    for (text, kinds) in [
        (rule("") + &proxy("app"), &[][..]),
        (rule(""), &["no-way-in"]),
        (
            rule("[decide]\nlisten = '127.0.0.1:1'"),
            &["no-trusted-proxy"],
        ),
        (rule("per = 'cookie:id'") + &proxy("app"), &["made-up-keys"]),
        (rule("per = 'app'") + &proxy("app"), &["app-key-unseen"]),
    ] {
        let warnings = parse(&text).unwrap().warnings(&Lists::default());
        assert_eq!(
            warnings.iter().map(|it| it.kind).collect::<Vec<_>>(),
            kinds,
            "{text}"
        );
    }
}

#[test]
fn a_page_that_breaks_is_named_and_the_last_good_one_stays() {
    let (folder, policy) = (
        tempfile::tempdir().unwrap(),
        parse(&rule("page = 'p.html'")).unwrap(),
    );
    let write = |bytes: &[u8]| fs::write(folder.path().join("p.html"), bytes).unwrap();
    write(b"<p>Wait");
    let good = Lists::load(&policy, folder.path()).unwrap();
    for (bytes, cause) in [
        (&b""[..], "empty"),
        (b"caf\xe9", "UTF-8"),
        (&[b'x'; 32_001], "larger"),
    ] {
        write(bytes);
        let (lists, errors) = good.reload(&policy, folder.path());
        assert_eq!(lists.page("r"), Some("<p>Wait"));
        assert!(format!("{errors:?}").contains(cause), "{errors:?}");
    }
}

#[test]
fn a_rate_of_zero_blocks_and_takes_no_burst() {
    let parse = |keys: &str| {
        let text = format!("http = [{{ name = 'r', paths = ['/admin'], rate = '0/s', {keys} }}]");
        Policy::parse(&text, "test.toml".as_ref())
    };
    let words = parse("").unwrap().http[0].in_words();
    assert_eq!(words, "Blocks all requests for /admin; each gets a 403.");
    let error = parse("burst = 1").unwrap_err().to_string();
    assert!(error.contains("takes no `burst`"), "{error}");
}

#[test]
fn keys_are_read_back_in_words_with_what_cannot_see_them() {
    let keys = "per = ['form:user', 'subnet']\nwithout_key = 'skip'\nexcept_methods = ['GET']
        query = { a = ['b', ''] }\nexcept_headers = { x-y = '*' }\nkeys = { 'jwt:paid' = true }";
    let sections = "[jwt]\nkey_file = 'k'\nissuer = 'me'\n[decide]\nlisten = '127.0.0.1:1'";
    let policy = parse(&(rule(keys) + &proxy("http://127.0.0.1:2") + sections)).unwrap();
    assert_eq!(
        policy.http[0].in_words(),
        "Each combination of form:user and subnet may send 5 requests at once, then 5 a minute, \
         counting all requests with jwt:paid equal to `true` where query:a is `b` or absent, \
         but not GET, but not where header:x-y is present; the excess gets a 429. \
         A request without the key is not counted. Keys from the body are trimmed and case-folded. \
         A body that is over 1MB or cannot be read is refused."
    );
    assert_eq!(
        policy.sections_in_words(),
        [
            "A JWT in header:authorization counts if a key in k signed it, it is from me for any audience, and it has not expired."
        ]
    );
    let warnings = policy.warnings(&Lists::default());
    assert_eq!(
        Vec::from_iter(warnings.iter().map(|it| it.kind)),
        [
            "no-trusted-proxy",
            "made-up-keys",
            "body-unseen",
            "reads-every-body"
        ]
    );
}

#[test]
fn each_part_of_a_key_is_forgeable_unless_it_is_listed() {
    for (per, keys, forgeable) in [
        ("'header:a'", "'header:a' = '@k'", ""),
        ("['header:a', 'path']", "'header:a' = '@k'", "path"),
        ("'header:a'", "'header:b' = '@k'", "header:a"),
        (
            "'header:a'",
            "'header:a' = '@k', 'header:b' = '@k'",
            "header:a",
        ),
    ] {
        let rule = rule(&format!("per = {per}\nkeys = {{ {keys} }}"));
        let policy = parse(&format!("lists.k.key_files = ['k']\n{rule}")).unwrap();
        let sources = policy.http[0].forgeable_sources().map(ToString::to_string);
        assert_eq!(String::from_iter(sources), forgeable, "{rule}");
    }
}

#[test]
fn a_combination_with_a_subnet_is_not_one_with_an_address() {
    for part in ["address", "subnet"] {
        let policy = parse(&rule(&format!("per = ['path', '{part}']"))).unwrap();
        assert_eq!(policy.http[0].counted_per(), format!("path + {part}"));
    }
}

#[test]
fn an_error_repeats_no_secret() {
    for text in [
        "[jwt]\nsecret = 'hunter2'".to_owned(),
        "[jwt]\nclient_secret = hunter2".to_owned(),
        "jwt = { isuer = 'me', key = 'hunter2' }".to_owned(),
        rule("keys = { 'header:a' = ['hunter2', 'hunter2é'], 'header:b' = 'hunter2' }"),
        rule("keys.'header:a' = ['hunter2']"),
        rule("[http.except_keys]\n'header:a' = [\n'hunter2',\n]"),
        rule("keys = ['hunter2']"),
    ] {
        let error = parse(&text).unwrap_err();
        assert!(
            error.contains("****") && !error.contains("hunter"),
            "{error}"
        );
    }
}

#[test]
fn a_local_proxy_that_ends_tls_needs_no_trusted_proxy() {
    let plain = proxy("app").replace("0.0.0.0", "127.0.0.1");
    let with_tls = format!("{plain}tls = {{ cert_file = 'a', key_file = 'b' }}");
    let warns = |text: String| {
        let warnings = parse(&text).unwrap().warnings(&Lists::default());
        warnings.iter().any(|it| it.kind == "no-trusted-proxy")
    };
    assert_eq!([plain, with_tls].map(warns), [true, false]);
}
