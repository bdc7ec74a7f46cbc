package quota

import (
	"errors"
	"fmt"
	"math/big"
	"slices"
	"strings"
	"time"
)

const maxTextLen = 256

// Parse reads a limit as people write it, in any case and spacing:
//
//	100/s    100 per minute    100 requests a minute    100r/m    100 RPM
//	10k/hour    50,000 a day    90 per 15 minutes    100/1m30s    0.5/s
//	90k tokens/m    90k TPM    8 concurrent    8 at once
//	5000/h burst 50    200/m sliding-log    1000/day America/New_York
//
// A count comes first, then a unit unless it is requests, then a period. An
// algorithm, a burst and a time zone may follow in any order. A burst implies
// a token bucket, and a zone a fixed window.
//
// Straight after the count, "m" is a million; in the period it is a minute, so
// "2m tokens/m" is two million a minute. A fractional count stretches the
// period: "0.5/s" is one every 2 s. Text with two likely readings, such as
// "1,5/s", "1.000/s" or "100/month", is an error that says what to write.
//
// The result is valid and canonical: texts that mean the same give == limits.
func Parse(s string) (Limit, error) {
	if len(s) > maxTextLen {
		return Limit{}, fmt.Errorf("quota: limit is %d bytes long; at most %d are allowed", len(s), maxTextLen)
	}
	p := limitParser{scanner: scanner(strings.Join(strings.Fields(s), " "))}
	for _, step := range []func() error{p.readCount, p.readUnit, p.readPeriod, p.readOptions, p.finish} {
		if err := step(); err != nil {
			return Limit{}, fmt.Errorf("quota: limit %q: %w", s, err)
		}
	}
	return p.limit.canonical(), nil
}

// The vocabulary. A space in a phrase also matches '-', '_' or nothing.
var (
	requestWords = []string{
		"r", "req", "reqs", "request", "requests", "call", "calls", "query", "queries", "times", "api calls", "api requests",
		"transaction", "transactions", "txn", "txns", "op", "ops", "operation", "operations", "hit", "hits",
	}
	perWords    = []string{"per", "a", "an", "every", "each", "in"}
	atOnceWords = []string{"concurrent", "concurrently", "simultaneous", "parallel", "in parallel", "in flight", "at once", "at a time"}

	multiplierWords = map[string]int64{"k": 1e3, "thousand": 1e3, "m": 1e6, "million": 1e6, "billion": 1e9}

	// rateWords stand for a period, and some for a unit too.
	rateWords = map[string]Limit{
		"rps": {Period: time.Second}, "rpm": {Period: time.Minute}, "rph": {Period: time.Hour}, "rpd": {Period: oneDay},
		"qps": {Period: time.Second}, "qpm": {Period: time.Minute}, "qph": {Period: time.Hour}, "qpd": {Period: oneDay},
		"tpm": {Period: time.Minute, Unit: "tokens"}, "tpd": {Period: oneDay, Unit: "tokens"},
		"hourly": {Period: time.Hour}, "daily": {Period: oneDay}, "weekly": {Period: 7 * oneDay},
	}

	// periodWords may also take a plural s, if longer than a letter.
	periodWords = map[string]time.Duration{
		"ms": time.Millisecond, "msec": time.Millisecond, "millisecond": time.Millisecond,
		"s": time.Second, "sec": time.Second, "second": time.Second,
		"m": time.Minute, "min": time.Minute, "minute": time.Minute,
		"h": time.Hour, "hr": time.Hour, "hour": time.Hour,
		"d": oneDay, "day": oneDay,
		"w": 7 * oneDay, "wk": 7 * oneDay, "week": 7 * oneDay,
	}
	calendarWords = []string{"mo", "mon", "month", "months", "monthly", "y", "yr", "year", "years", "yearly"}

	algorithmWords = [...][]string{
		LeakyBucket:    {"leaky bucket"},
		TokenBucket:    {"token bucket"},
		FixedWindow:    {"fixed window"},
		SlidingLog:     {"sliding log", "sliding window log"},
		SlidingCounter: {"sliding counter", "sliding window counter"},
	}
)

// isKeyword reports whether the lower-case word has a meaning of its own where
// a unit would stand.
func isKeyword(word string) bool {
	_, rate := rateWords[word]
	return rate || multiplierWords[word] != 0 || word == "tps" || word == "monthly" || word == "yearly" ||
		isPhrase(word, perWords...) || isPhrase(word, atOnceWords...)
}

// A limitParser fills in limit from left to right.
type limitParser struct {
	scanner
	limit Limit
	count *big.Rat // as written; finish makes it whole
}

func (p *limitParser) readCount() (err error) {
	p.count, err = p.amount("count")
	return err
}

func (p *limitParser) readUnit() error {
	joined := !strings.HasPrefix(string(p.scanner), " ")
	word := p.peekWord()
	ahead := p.scanner // a copy, to look past the first word of "at once"
	if p.accept(requestWords...) || word == "" || isKeyword(word) || ahead.accept(atOnceWords...) {
		return nil
	}
	// In "1e6/s" or "2b/day" the letters were meant as part of the number.
	if joined && word != "token" && word != "tokens" {
		return fmt.Errorf("unknown suffix %q on the count; use k or m, or put a space before a unit", word)
	}
	p.accept(word)
	p.limit.Unit = word
	return nil
}

func (p *limitParser) readPeriod() error {
	word := p.peekWord()
	rate, isRate := rateWords[word]
	switch {
	case p.accept(atOnceWords...):
		p.accept(requestWords...)
		p.limit.Algorithm = Concurrent
		return nil
	case isRate && (p.limit.Unit == "" || strings.HasSuffix(word, "ly")):
		p.accept(word)
		p.limit.Period = rate.Period
		p.limit.Unit += rate.Unit // at most one of them is set
		return nil
	case word == "tps":
		return errors.New(`TPS may be transactions or tokens; write "100/s" or "100 tokens/s"`)
	case p.acceptByte("/") || p.accept(perWords...) || isPhrase(word, calendarWords...):
		return p.readDuration()
	case p.rest() == "":
		return errors.New(`no period; write "100/s", "100/min" or "100 concurrent"`)
	}
	return fmt.Errorf(`expected "/" or "per" before %q; write "100/s" or, with a one-word unit, "100 input-tokens/s"`, p.rest())
}

// readDuration reads "minute", "15 minutes" or "1m30s".
func (p *limitParser) readDuration() error {
	total := new(big.Rat)
	for last, more := time.Duration(0), true; more; {
		n, numbered := big.NewRat(1, 1), p.atNumber()
		if numbered {
			text := p.take(isNumberByte)
			if n = decimal(text); n == nil {
				return fmt.Errorf(`%q in the period is not a number; write "90s" or "1.5m"`, text)
			}
		}
		word := strings.ToLower(p.take(isLetter))
		unit := periodWords[word]
		if unit == 0 && len(word) > 2 {
			unit = periodWords[strings.TrimSuffix(word, "s")]
		}
		switch {
		case slices.Contains(calendarWords, word):
			return errors.New(`months and years vary in length; give the period in days, as in "100/30d"`)
		case word == "":
			return errors.New(`the period needs a unit of time, as in "100/s" or "100/60s"`)
		case unit == 0:
			return fmt.Errorf("unknown period %q; use ms, s, min, hour, day or week", word)
		case last != 0 && unit >= last:
			return errors.New(`the parts of a period go from large to small, as in "1m30s"`)
		}
		last, more = unit, numbered && p.atNumber()
		total.Add(total, n.Mul(n, big.NewRat(int64(unit), 1)))
	}
	var ok bool
	if p.limit.Period, ok = within(total, minLimitPeriod, maxLimitPeriod); !ok {
		return errors.New("the period must be from 1ms to 366 days, in whole nanoseconds")
	}
	return nil
}

func (p *limitParser) readOptions() error {
	for p.rest() != "" {
		p.acceptByte(",;")
		p.accept("with a", "with")
		bracketed := p.acceptByte("(")
		if err := p.readOption(); err != nil {
			return err
		}
		if bracketed && !p.acceptByte(")") {
			return errors.New(`a "(" is not closed; write the options without brackets`)
		}
	}
	return nil
}

func (p *limitParser) readOption() error {
	l, rest := &p.limit, p.rest()
	for a, names := range algorithmWords {
		if p.accept(names...) {
			if l.Algorithm != Auto {
				return fmt.Errorf("two algorithms, %v and %v; keep one", l.Algorithm, Algorithm(a))
			}
			l.Algorithm = Algorithm(a)
			return nil
		}
	}
	switch {
	case p.accept("sliding window", "sliding", "rolling window", "rolling"):
		return errors.New(`a sliding window comes in two kinds; write "sliding-log" (exact) or "sliding-counter" (small)`)
	case p.accept("burst"):
		return p.readBurst()
	case p.atNumber() || p.accept("and"):
		return fmt.Errorf("%q looks like a second limit; give each limit separately", rest)
	}
	word := p.take(isZoneByte)
	// The respelling goes first, as some file systems find a zone in any case.
	zone := respellZone(word)
	if checkZone(zone) != nil {
		zone = word
	}
	// A word with a slash was meant as a zone, so check explains what is wrong.
	if word == "" || !isLetter(word[0]) || !strings.Contains(word, "/") && checkZone(zone) != nil {
		return fmt.Errorf(`unexpected text %q; a limit may end with an algorithm such as "sliding-log", a "burst 50" or a zone such as "America/New_York"`, rest)
	}
	if l.Zone != "" {
		return fmt.Errorf("two zones, %s and %s; keep one", l.Zone, zone)
	}
	l.Zone = zone
	return nil
}

func (p *limitParser) readBurst() error {
	if p.limit.Burst != 0 {
		return errors.New("two bursts; keep one")
	}
	if !p.acceptByte("=:") {
		p.accept("of")
	}
	n, err := p.amount("burst")
	if err != nil {
		return err
	}
	if !n.IsInt() {
		return errors.New("the burst must be a whole number")
	}
	p.limit.Burst = n.Num().Int64()
	return nil
}

// finish makes the count whole, by stretching the period, and checks the result.
func (p *limitParser) finish() error {
	l := &p.limit
	if !p.count.IsInt() {
		// The period as written picks the algorithm: "33.33/m" is still spaced
		// once it has become 3333 in 100 minutes. A window cannot be stretched
		// like that, since it would let the larger count go at once.
		*l = l.Resolved()
		isBucket := l.Algorithm == LeakyBucket || l.Algorithm == TokenBucket
		if l.Algorithm == Concurrent || !isBucket && p.count.Num().Cmp(big.NewInt(1)) != 0 {
			return fmt.Errorf("a %v limit needs a whole count; round it down", l.Algorithm)
		}
		if l.Algorithm == TokenBucket && l.Burst == 0 {
			l.Burst = max(1, new(big.Int).Quo(p.count.Num(), p.count.Denom()).Int64())
		}
		stretch := new(big.Rat).SetInt(p.count.Denom())
		p.count.Mul(p.count, stretch)
		var ok bool
		l.Period, ok = within(stretch.Mul(stretch, big.NewRat(int64(l.Period), 1)), minLimitPeriod, maxLimitPeriod)
		if _, fits := within[int64](p.count, 1, maxLimitCount); !ok || !fits {
			return errors.New("the count has too many decimals for its period; round it")
		}
	}
	l.Count = p.count.Num().Int64()
	return l.check()
}

// within returns r if it is a whole number from lo to hi.
func within[T ~int64](r *big.Rat, lo, hi T) (T, bool) {
	n := T(r.Num().Int64())
	return n, r.IsInt() && r.Num().IsInt64() && lo <= n && n <= hi
}

// respellZone gives a zone's name the capitals that the database, which is
// case-sensitive, most likely uses.
func respellZone(zone string) string {
	var b strings.Builder
	for s := strings.ToLower(zone); s != ""; {
		n := max(1, span(s, isLetter))
		switch word := s[:n]; word {
		case "us", "utc", "gmt", "cet", "eet", "wet", "est", "mst", "hst":
			b.WriteString(strings.ToUpper(word))
		case "of", "au", "es":
			b.WriteString(word)
		default:
			b.WriteString(strings.ToUpper(word[:1]) + word[1:])
		}
		s = s[n:]
	}
	return b.String()
}

// A scanner is the text still to be read, with its spaces collapsed. Its
// methods skip a leading space, and consume nothing unless they match.
type scanner string

func (s *scanner) rest() string { return strings.TrimPrefix(string(*s), " ") }

func (s *scanner) atNumber() bool { return span(s.rest(), isDigitOrPoint) > 0 }

// peekWord returns the next word in lower case, or "" if none comes next.
func (s *scanner) peekWord() string {
	rest := s.rest()
	if span(rest, isLetter) == 0 {
		return ""
	}
	return strings.ToLower(rest[:span(rest, isNameByte)])
}

// take consumes the bytes that satisfy ok.
func (s *scanner) take(ok func(byte) bool) string {
	rest := s.rest()
	n := span(rest, ok)
	if n > 0 {
		*s = scanner(rest[n:])
	}
	return rest[:n]
}

// acceptByte consumes one of the bytes in set.
func (s *scanner) acceptByte(set string) bool {
	rest := s.rest()
	if rest == "" || strings.IndexByte(set, rest[0]) < 0 {
		return false
	}
	*s = scanner(rest[1:])
	return true
}

// accept consumes the first of the phrases that comes next as whole words.
func (s *scanner) accept(phrases ...string) bool {
	for _, phrase := range phrases {
		if rest, ok := cutPhrase(s.rest(), phrase); ok {
			*s = scanner(rest)
			return true
		}
	}
	return false
}

func cutPhrase(s, phrase string) (rest string, ok bool) {
	for {
		word, more, found := strings.Cut(phrase, " ")
		if len(s) < len(word) || !strings.EqualFold(s[:len(word)], word) {
			return "", false
		}
		s, phrase = s[len(word):], more
		if !found {
			return s, s == "" || !isNameByte(s[0])
		}
		if s != "" && (s[0] == ' ' || s[0] == '-' || s[0] == '_') {
			s = s[1:]
		}
	}
}

// isPhrase reports whether all of text is one of the phrases.
func isPhrase(text string, phrases ...string) bool {
	s := scanner(text)
	return text != "" && s.accept(phrases...) && s == ""
}

// amount reads a number such as "50,000" or "1.5k", above zero and at most
// maxLimitCount. Errors call it what.
func (s *scanner) amount(what string) (*big.Rat, error) {
	if s.acceptByte("-") {
		return nil, fmt.Errorf("the %s is negative; it must be above zero", what)
	}
	if !s.atNumber() {
		return nil, fmt.Errorf(`no %s; it must be a number, as in "100/s burst 20"`, what)
	}
	text := s.take(isNumberByte)
	for span(s.rest(), isDigit) == 3 { // "10 000"
		text += " " + s.take(isNumberByte)
	}
	if trimmed, ok := strings.CutSuffix(text, ","); ok { // punctuation: "burst 5, token-bucket"
		text, *s = trimmed, ","+*s
	}
	whole, fraction, _ := strings.Cut(text, ".")
	n := decimal(text)
	switch {
	case n == nil && strings.Contains(text, ","):
		return nil, fmt.Errorf(`the comma in %q is ambiguous; write decimals as "1.5" and thousands as "1500" or "1,500"`, text)
	case n == nil:
		return nil, fmt.Errorf(`the %s %q is not a number; write it as "1500", "1,500" or "1.5k"`, what, text)
	case n.Sign() == 0:
		return nil, fmt.Errorf("the %s is zero; it must be above zero, or left out if there is to be no limit", what)
	case len(fraction) == 3 && len(whole) >= 1 && len(whole) <= 3 && whole[0] != '0':
		return nil, fmt.Errorf("%q is ambiguous, as the point may mark thousands or decimals; write %s or %s0", text, whole+fraction, text)
	}
	if word := s.peekWord(); multiplierWords[word] != 0 {
		s.accept(word)
		n.Mul(n, big.NewRat(multiplierWords[word], 1))
	}
	if n.Cmp(big.NewRat(maxLimitCount, 1)) > 0 {
		return nil, fmt.Errorf("the %s is too large; it must be at most 1e12", what)
	}
	return n, nil
}

// decimal returns the exact value of text, or nil if it is malformed.
// Underscores may stand between any digits, commas and spaces only between thousands.
func decimal(text string) *big.Rat {
	whole, fraction, hasPoint := strings.Cut(text, ".")
	if hasPoint && fraction == "" || span(fraction, isDigit) < len(fraction) {
		return nil
	}
	groups := strings.Split(strings.ReplaceAll(whole, " ", ","), ",")
	for i, g := range groups {
		if i > 0 && len(g) != 3 || len(groups) > 1 && (len(g) > 3 || strings.Contains(g, "_") || whole[0] == '0') {
			return nil
		}
	}
	n, _ := new(big.Rat).SetString("0" + strings.Join(groups, "") + "." + fraction + "0")
	return n
}

// span returns the length of the longest prefix of s whose bytes satisfy ok.
func span(s string, ok func(byte) bool) int {
	n := 0
	for n < len(s) && ok(s[n]) {
		n++
	}
	return n
}

func isDigit(c byte) bool        { return '0' <= c && c <= '9' }
func isDigitOrPoint(c byte) bool { return isDigit(c) || c == '.' }
func isNumberByte(c byte) bool   { return isDigitOrPoint(c) || c == ',' || c == '_' }
func isLetter(c byte) bool       { return 'a' <= c && c <= 'z' || 'A' <= c && c <= 'Z' }
func isNameByte(c byte) bool     { return isLetter(c) || isDigit(c) || c == '-' || c == '_' }
func isZoneByte(c byte) bool     { return isNameByte(c) || c == '/' || c == '+' }
