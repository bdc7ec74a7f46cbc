package headers

import (
	"net/http"
	"strings"
	"time"
)

// A clock turns the times in a reply into delays. It goes by the server's own
// Date where it can, so that a difference between the two clocks cancels out.
type clock struct {
	now  time.Time
	date string // the Date header, parsed on first use

	parsed bool
	server time.Time
}

// sent returns when the reply was sent, by the server's clock if it says.
func (c *clock) sent() time.Time {
	if !c.parsed {
		c.parsed, c.server = true, c.now
		t, ok := parseFixedDate(c.date)
		if !ok {
			first, _ := cutMember(clean(c.date))
			t, ok = parseTime(first)
		}
		if ok {
			c.server = t
		}
	}
	return c.server
}

// age is the reply's age plus however slow the server's clock is.
func (c *clock) age() time.Duration { return c.now.Sub(c.sent()) }

// until reads a delay, an epoch time or a date, and returns how far off it is.
// A bare number that is no epoch time counts in the given unit.
func (c *clock) until(s string, unit time.Duration) (d time.Duration, absolute, ok bool) {
	if n, ok := parseNumber(s); ok {
		d, absolute = c.untilNumber(n, unit)
		return d, absolute, true
	}
	if t, ok := parseTime(s); ok {
		return between(c.sent(), t), true, true
	}
	if s == "" || isLetter(s[0]) && !strings.HasPrefix(s, "PT") {
		return 0, false, false // "day" is a window, not a delay
	}
	d, ok = parseSpan(s, unit)
	return d, false, ok
}

// untilNumber reads n as Unix time, in seconds or a finer unit, if that puts
// it within a year of either clock, and otherwise as a delay. A fixed threshold
// would fail on test clocks, which start before the billionth second.
func (c *clock) untilNumber(n number, unit time.Duration) (d time.Duration, absolute bool) {
	const (
		earliest = 1e8 // as a delay, three years; as a time, 1973
		reach    = int64(year / time.Second)
	)
	if n.negative || n.whole < earliest {
		return n.times(unit), false
	}
	for _, from := range [...]time.Time{c.sent(), c.now} {
		for u := min(unit, time.Second); u > 0; u /= 1000 {
			perSecond := int64(time.Second / u)
			seconds := n.whole / perSecond
			if max(from.Unix()-reach, earliest) <= seconds && seconds <= from.Unix()+reach {
				return between(from, time.Unix(seconds, n.whole%perSecond*int64(u)+n.billionths/perSecond)), true
			}
		}
	}
	return n.times(unit), false
}

func between(from, to time.Time) time.Duration { return min(max(to.Sub(from), 0), forever) }

// Layouts without a zone are read as UTC.
var timeLayouts = []string{
	time.RFC3339,
	http.TimeFormat,
	"Mon, 2 Jan 2006 15:04:05 GMT",
	"Mon, 2 Jan 2006 15:04:05 UTC",
	"Mon, 2 Jan 2006 15:04:05 -0700",
	"Monday, 02-Jan-06 15:04:05 GMT",
	time.ANSIC,
	"2006-01-02T15:04Z07:00",
	"2006-01-02T15:04:05Z0700",
	"2006-01-02T15:04:05",
	"2006-01-02 15:04:05Z07:00",
	"2006-01-02 15:04:05 -0700",
	"2006-01-02 15:04:05 UTC",
	time.DateTime,
}

func parseTime(s string) (time.Time, bool) {
	if t, ok := parseFixedDate(s); ok {
		return t, true
	}
	if len(s) < len("2006-01-02T15:04Z") || len(s) > 64 {
		return time.Time{}, false
	}
	for _, layout := range timeLayouts {
		if t, err := time.Parse(layout, s); err == nil {
			return t, true
		}
	}
	return time.Time{}, false
}

// parseFixedDate is a short cut for "Mon, 02 Jan 2006 15:04:05 GMT", the form
// of nearly every Date header. It takes a fraction of time.Parse's time.
func parseFixedDate(s string) (time.Time, bool) {
	if len(s) != len(http.TimeFormat) || !isWeekday(s[:3]) || s[3:5] != ", " || s[25:] != " GMT" {
		return time.Time{}, false
	}
	month := strings.Index(" Jan Feb Mar Apr May Jun Jul Aug Sep Oct Nov Dec ", s[7:12])
	ok := month%4 == 0 && s[16] == ' ' && s[19] == ':' && s[22] == ':'
	twoDigits := func(i, most int) int {
		n := int(s[i]-'0')*10 + int(s[i+1]-'0')
		ok = ok && isDigit(s[i]) && isDigit(s[i+1]) && n <= most
		return n
	}
	dd := twoDigits(5, 31)
	t := time.Date(twoDigits(12, 99)*100+twoDigits(14, 99), time.Month(month/4+1), dd,
		twoDigits(17, 23), twoDigits(20, 59), twoDigits(23, 59), 0, time.UTC)
	return t, ok && t.Day() == dd
}
