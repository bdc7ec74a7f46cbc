package policy

import (
	"math"
	"testing"

	"github.com/weir/weir/internal/store"
)

const second = store.Second

// settled is a pace of 10 a second whose cycle began at 100 s, after 1,000 calls.
func settled() Pace {
	return Pace{
		Rate: 10, Measured: 10, From: 100 * second, Anchor: 1000, Accepted: 1000,
		Start: 100 * second, Seq: 1000, Calls: longCycle, Time: longTime,
	}
}

// refuse has the call after the accepted ones refused, with no wait stated.
func refuse(p *Pace, at Micros, accepted float64) {
	seq := p.Seq + accepted + 1
	p.Refused(Refusal{
		At: at, Now: at + second/25, Seq: seq, Accepted: p.Accepted + accepted,
		Recent: Sample{At: at - second, Seq: seq - min(accepted, 10)},
	}, 0, true)
}

func TestPaceFollowsTheMeasureOfABusyCycle(t *testing.T) {
	p := settled()
	if refuse(&p, 110*second, 85); math.Abs(p.Rate-8.5) > 0.15 {
		t.Errorf("85 calls in 10 s make a pace of %v", p.Rate)
	}
}

func TestIdleSpellIsNoMeasure(t *testing.T) {
	for name, spell := range map[string]func(*Pace){
		"some calls":     func(p *Pace) { refuse(p, 400*second, 30) },
		"two in a flash": func(p *Pace) { refuse(p, 400*second, 1); refuse(p, 401*second, 6) },
	} {
		p := settled()
		if spell(&p); p.Rate < 4.5 {
			t.Errorf("%s: the pace fell from 10 to %v", name, p.Rate)
		}
	}
}

func TestOneOutageLeavesThePaceAndASecondShowsAWindow(t *testing.T) {
	p := settled()
	outage := func(from Micros) {
		for at := from; at < from+20*second; at += 2 * second {
			refuse(&p, at, 0)
		}
	}
	outage(101 * second)
	if refuse(&p, 140*second, 200); p.Rate != 10 || p.Windowed {
		t.Errorf("after one run of refusals: %+v", p)
	}
	if outage(141 * second); p.Rate != 5 || !p.Windowed {
		t.Errorf("after two, with 200 calls in 40 s: %+v", p)
	}
}

func TestPaceRisesOnlyWithBothCallsAndTime(t *testing.T) {
	p := settled()
	start := p.At(p.Start, p.Seq, true)
	idle, flash := p.At(p.Start+store.Minute, p.Seq, true), p.At(p.Start, p.Seq+1000, true)
	busy, flat := p.At(p.Start+store.Minute, p.Seq+1000, true), p.At(p.Start+store.Minute, p.Seq+1000, false)
	if start >= 10 || idle != start || flash != start || flat != start || busy < 20 {
		t.Errorf("start %v, idle %v, flash %v, not probing %v, busy %v", start, idle, flash, flat, busy)
	}
}

func TestBackoffDoublesUntilCallsAreAccepted(t *testing.T) {
	var b Backoff
	for i, want := range []Micros{0, firstPause, 2 * firstPause, 4 * firstPause} {
		// The count wavers within the doubt.
		if got := b.Refused(Micros(i)*second, 50+float64(i%2*3), 3); got != want {
			t.Errorf("round %d: pause %v, want %v", i, got, want)
		}
	}
	if got := b.Refused(5*second, 54, 3); got != 0 || b.Hopeless(200*second) {
		t.Errorf("after relief: pause %v, %+v", got, b)
	}
}

func TestHealthIsNotOutvotedByALongCalm(t *testing.T) {
	var h Health
	for range 1000 {
		h.Succeeded(second, false)
	}
	for n := 1; n <= 10; n++ {
		h.Failed(second, n > 1)
		if failing, answered := h.Failing(0.5, 10); failing != (n == 10) || answered {
			t.Errorf("after %d failures, the first unanswered: failing %v, answered %v", n, failing, answered)
		}
	}
}

func TestUnseenRouteGoesWithItsNearestNeighbour(t *testing.T) {
	const core, search Set = 1, 2
	var rs Routes
	rs.Describe(0, 5000, 0)
	rs.Describe(1, 30, Depth("search", "/search/code"))
	for path, set := range map[string]Set{"/repos/7/issues": core, "/search/code": search} {
		r := NewRoute("GET", path)
		rs.Learn(&r, set)
	}
	for path, want := range map[string]Set{"/repos/81/issues": core, "/search/users": search, "/user": core, "": core} {
		r := NewRoute("GET", path)
		if got, seen := rs.Lookup(&r); got != want || seen != (path == "/repos/81/issues") {
			t.Errorf("%q: budgets %b, seen %v; want %b", path, got, seen, want)
		}
	}
}
