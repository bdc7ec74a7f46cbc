package headers

import (
	"strconv"
	"strings"
)

func isDigit(c byte) bool  { return '0' <= c && c <= '9' }
func isUpper(c byte) bool  { return 'A' <= c && c <= 'Z' }
func isLetter(c byte) bool { return 'a' <= c|0x20 && c|0x20 <= 'z' }
func isAlnum(c byte) bool  { return isLetter(c) || isDigit(c) }

func lower(c byte) byte {
	if isUpper(c) {
		return c + 'a' - 'A'
	}
	return c
}

// is reports whether s is the ASCII text want, in any case.
func is(s, want string) bool { return len(s) == len(want) && (s == want || strings.EqualFold(s, want)) }

// hasSuffix is like is, for the end of s. The suffix is in lower case.
func hasSuffix(s, suffix string) bool {
	if len(s) < len(suffix) {
		return false
	}
	for i := 1; i <= len(suffix); i++ {
		if lower(s[len(s)-i]) != suffix[len(suffix)-i] {
			return false
		}
	}
	return true
}

// hasWord reports whether want is one of the runs of letters in s.
func hasWord(s, want string) bool {
	start := 0
	for i := 0; i <= len(s); i++ {
		if i == len(s) || !isLetter(s[i]) {
			if is(s[start:i], want) {
				return true
			}
			start = i + 1
		}
	}
	return false
}

// clean trims a header line, and blanks one that is too long: cut short, it
// could read as a different number.
func clean(line string) string {
	if len(line) > maxValueLen {
		return ""
	}
	return strings.TrimSpace(line)
}

// cut splits s at the first sep outside double quotes, and trims both sides.
func cut(s string, sep byte) (before, after string, found bool) {
	quoted := false
	for i := 0; i < len(s); i++ {
		switch c := s[i]; {
		case c == '"':
			quoted = !quoted
		case quoted && c == '\\':
			i++
		case !quoted && c == sep:
			return strings.TrimSpace(s[:i]), strings.TrimSpace(s[i+1:]), true
		}
	}
	return s, "", false
}

// cutMember takes the first member off a comma-separated list. The comma after
// the weekday of an HTTP date separates nothing.
func cutMember(list string) (member, rest string) {
	member, rest, _ = cut(list, ',')
	if rest != "" && isDigit(rest[0]) && isWeekday(member) {
		_, rest, _ = cut(rest, ',')
		member = strings.TrimRight(list[:len(list)-len(rest)], ", \t")
	}
	return member, rest
}

func isWeekday(s string) bool {
	switch s {
	case "Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun":
		return true
	}
	return strings.HasSuffix(s, "day")
}

// cutPair splits "key=value" or "key:value".
func cutPair(s string) (key, value string, ok bool) {
	if key, value, ok = cut(s, '='); !ok {
		key, value, ok = cut(s, ':')
	}
	return key, unquote(value), ok
}

func unquote(s string) string {
	if s != "" && s[0] == '"' {
		if u, err := strconv.Unquote(s); err == nil {
			return u
		}
	}
	return s
}

// label bounds a name or unit that the server chose.
func label(s string) string { return s[:min(len(s), maxLabelLen)] }
