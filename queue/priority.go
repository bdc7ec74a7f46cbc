package queue

import "strconv"

// Priority orders waiting calls. A value beyond Low or High counts as that.
type Priority int

// The priorities. The zero value is Normal.
const (
	Low Priority = iota - 1
	Normal
	High
)

const classes = 3

// String returns "low", "normal" or "high".
func (p Priority) String() string {
	switch p {
	case Low:
		return "low"
	case Normal:
		return "normal"
	case High:
		return "high"
	}
	return "Priority(" + strconv.Itoa(int(p)) + ")"
}

// class returns p as an index, lowest first.
func (p Priority) class() int { return int(min(max(p, Low), High) - Low) }

// patience is how many turns in a row may pass over a lower priority.
const patience = 9

// turns shares service between priorities: the highest goes, but every tenth
// contested turn goes to a lower one, so that none starves.
type turns struct {
	streak int             // contested turns in a row that went to the highest
	winner int             // the class that took the last of them
	tick   uint64          // turns so far
	last   [classes]uint64 // the tick of each class's last turn
}

// pick returns the class whose turn it is among those present, or -1.
func (t *turns) pick(present [classes]int) int {
	top := highest(present[:])
	if t.streak < patience {
		return top
	}
	pick := top
	for c := top - 1; c >= 0; c-- {
		if present[c] > 0 && (pick == top || t.last[c] < t.last[pick]) {
			pick = c
		}
	}
	return pick
}

// took records a turn for class c.
func (t *turns) took(c int, present [classes]int) {
	t.tick++
	t.last[c] = t.tick
	switch {
	case c < highest(present[:]):
		t.streak = 0
	case highest(present[:c]) >= 0:
		t.streak, t.winner = t.streak+1, c
	case c < t.winner:
		t.streak = 0
	}
}

func highest(present []int) int {
	c := len(present) - 1
	for c >= 0 && present[c] == 0 {
		c--
	}
	return c
}
