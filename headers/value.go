package headers

import (
	"strings"
	"time"
)

// read takes in one header.
func (r *reply) read(f field) {
	n := frequentNames[f.key]
	if n == nil {
		key := f.key
		if d := findDialect(key); d != nil {
			r.isolated = r.isolated || d.isolates(f.lines)
			key = d.readAs
		}
		n = new(name)
		if n.parse(key); n.ignored() {
			return
		}
	}
	for _, line := range f.lines {
		if !r.readNumber(n, line) {
			r.readLine(n, clean(line))
		}
	}
}

// frequentNames holds the commonest names, parsed once and never changed. None
// may be a dialect.
var frequentNames = func() map[string]*name {
	keys := []string{"Ratelimit", "Ratelimit-Policy", "Retry-After"}
	for _, prefix := range []string{"X-Ratelimit-", "X-Rate-Limit-", "Ratelimit-"} {
		for _, part := range []string{"Limit", "Remaining", "Reset", "Used", "Resource"} {
			keys = append(keys, prefix+part, prefix+part+"-Requests", prefix+part+"-Tokens")
		}
	}
	names := make(map[string]*name, len(keys))
	for _, key := range keys {
		names[key] = new(name)
		names[key].parse(key)
	}
	return names
}()

// readNumber is a short cut past readLine for the usual value, a lone number.
func (r *reply) readNumber(n *name, line string) bool {
	if n.role&(anyCount|anyReset) == 0 || len(line) > maxValueLen {
		return false
	}
	value, ok := parseNumber(line)
	if !ok {
		return false
	}
	var d draft
	if d.begin(n); n.role&anyCount != 0 {
		d.setCount(n.role, value)
	} else {
		d.reset, d.absolute = r.clock.untilNumber(value, n.timeScale())
		d.has, d.seen = n.role, n.role
	}
	r.ledger.add(&d)
	return true
}

// readLine reads a comma-separated list. It is more lenient than a parser of
// structured fields (RFC 9651), since most servers only come close to those.
func (r *reply) readLine(n *name, line string) {
	var leadsBare bool
	for i := 0; i == 0 || line != "" && i < maxMembers; i++ {
		var member string
		member, line = cutMember(line)
		head, params, _ := cut(member, ';')

		switch {
		case n.role == roleRetryAfter:
			r.readWait(n, unquote(head))
		case n.role == roleShouldRetry:
			r.noRetry = r.noRetry || n.saw(retryWord) && is(head, "false")
		case n.role&^(anyCount|rolePolicy) == 0 && isStructured(head, params):
			r.readStructured(n, member)
		default:
			d := r.readPlain(n, unquote(head), params)
			// In "100, 100;w=60, 5000;w=3600" only the first member is the
			// limit that Remaining and Reset describe.
			d.policy = n.role == rolePolicy || leadsBare && d.window > 0
			leadsBare = leadsBare || i == 0 && d.window == 0
			r.ledger.add(&d)
		}
	}
}

func (r *reply) readWait(n *name, value string) {
	d, _, ok := r.clock.until(value, n.timeScale())
	switch {
	case !ok || value[0] == '-':
	case n.scale == time.Millisecond:
		r.waitMillis.atLeast(d)
	default:
		r.wait.atLeast(d)
	}
}

// readPlain reads a value whose meaning comes from its name.
func (r *reply) readPlain(n *name, value, params string) draft {
	var d draft
	d.begin(n)
	role := n.role
	if role == 0 || role == rolePolicy {
		role = roleLimit
	}
	if role&anyCount != 0 {
		role, value = d.readCompound(n, role, value)
	}
	// A bare name with a word for a value, such as X-RateLimit-Scope, is not
	// a broken limit, and takes no place among the limits.
	if d.set(role, value, n.timeScale(), &r.clock); n.role == 0 && d.has == 0 {
		d.seen = 0
	}
	for params != "" {
		var param string
		param, params, _ = cut(params, ';')
		if key, value, _ := cutPair(param); is(key, "w") || is(key, "window") {
			d.window, _ = parseSpan(value, time.Second)
		}
	}
	return d
}

// readCompound reads the second half of "32/40" (used of limit), "100/min",
// "100 per minute" or "20:1" (count in seconds). It returns the first half, and
// its role.
func (d *draft) readCompound(n *name, as role, value string) (role, string) {
	_, rest, ok := cutNumber(value)
	first := value[:len(value)-len(rest)]
	if span, per := strings.CutPrefix(rest, " per "); per {
		rest = ":" + span
	}
	if rest = strings.TrimSpace(rest); !ok || rest == "" || rest[0] != '/' && rest[0] != ':' {
		return as, value
	}
	second, _, _ := strings.Cut(rest[1:], "(") // Salesforce appends a comment
	second = strings.TrimSpace(second)

	if limit, ok := parseNumber(second); ok && rest[0] == '/' {
		d.setCount(roleLimit, limit)
		d.convincing = d.convincing || n.aboutLimits()
		if as == roleLimit {
			as = roleUsed
		}
		return as, first
	}
	window, ok := parseSpan(second, time.Second)
	if !ok {
		return as, value
	}
	d.window = window
	return as, first
}

// isStructured reports whether a list member carries names of its own.
func isStructured(head, params string) bool {
	if head == "" {
		return false
	}
	if _, rest, ok := cutNumber(head); ok && (rest == "" || !isLetter(rest[0])) {
		return false
	}
	return params != "" || strings.ContainsAny(head, "=:")
}

// readStructured reads a named item or a run of pairs.
func (r *reply) readStructured(n *name, member string) {
	if !n.aboutLimits() {
		return
	}
	head, params, _ := cut(member, ';')
	if _, _, ok := cutPair(head); !ok {
		r.readItem(n, label(unquote(head)), params)
		return
	}
	// Each key of "limit=9; remaining=4" or "user-hour-rem:4" is read as if
	// it were the end of the header's name.
	for i := 0; member != "" && i < maxMembers; i++ {
		var pair string
		pair, member, _ = cut(member, ';')
		key, value, _ := cutPair(pair)
		inner := *n
		inner.role = 0
		inner.parse(key)
		if inner.role == 0 {
			inner = *n
			inner.role = paramRole(key)
		}
		if inner.role != 0 && !inner.ignored() {
			d := r.readPlain(&inner, value, "")
			r.ledger.add(&d)
		}
	}
}

// readItem reads `"name";r=4;t=30`, as in the IETF drafts, or Azure's "name;4".
func (r *reply) readItem(n *name, item, params string) {
	d := draft{
		family:     n.family + hash(item),
		name:       item,
		unit:       n.fullUnit(),
		window:     n.window,
		labeled:    true,
		convincing: n.saw(rateLimitWord),
	}
	saysTimeLeft := n.role == 0
	for params != "" {
		var param string
		param, params, _ = cut(params, ';')
		switch key, value, ok := cutPair(param); {
		case !ok && n.role&anyCount != 0:
			d.set(n.role, param, time.Second, &r.clock)
			d.window = trailingSpan(item)
		case is(key, "qu"):
			d.unit = strings.ToLower(label(value))
		default:
			d.set(paramRole(key), value, time.Second, &r.clock)
			saysTimeLeft = saysTimeLeft && !is(key, "r")
		}
	}
	// Draft 12 renamed r and t to a and w, so there w is the time left. In a
	// policy, it is still the window.
	if saysTimeLeft && d.has&roleWindow != 0 && d.seen&(roleLimit|roleReset) == 0 {
		d.reset, d.window = d.window, 0
		d.has ^= roleWindow | roleReset
		d.seen ^= roleWindow | roleReset
	}
	r.ledger.add(&d)
}

// paramRole knows the one-letter keys of the IETF drafts, and whole words.
func paramRole(key string) role {
	switch key = strings.ToLower(key); key {
	case "q", "l", "limit", "quota":
		return roleLimit
	case "r", "a":
		return roleRemaining
	case "t":
		return roleReset
	case "w":
		return roleWindow
	}
	return lookup(key).role & (anyCount | anyTime)
}

// trailingSpan returns the window at the end of a name such as "HighCostGet3Min".
func trailingSpan(s string) time.Duration {
	i := len(s)
	for i > 0 && isLetter(s[i-1]) {
		i--
	}
	for i > 0 && isDigit(s[i-1]) {
		i--
	}
	return countedSpan([]byte(strings.ToLower(s[i:])))
}
