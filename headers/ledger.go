package headers

import (
	"cmp"
	"slices"
	"strings"
)

// A ledger assembles budgets from the pieces that single values give. It is an
// array so that it can live on the stack.
type ledger struct {
	drafts [maxDrafts]draft
	n      int
}

// add files a piece under the first draft of its family that lacks it, which
// pairs repeated headers by position. A matching window comes before position.
func (l *ledger) add(piece *draft) {
	if piece.seen == 0 {
		return
	}
	var home *draft
	for i := range l.n {
		d := &l.drafts[i]
		if d.family != piece.family || d.seen&piece.seen != 0 || d.policy || piece.policy {
			continue
		}
		if piece.window > 0 && d.window == piece.window {
			home = d
			break
		}
		if home == nil && (d.window == 0 || piece.window == 0 || (d.has|piece.has)&roleWindow != 0) {
			home = d
		}
	}
	if home != nil {
		home.absorb(piece)
	} else {
		l.push(piece)
	}
}

func (l *ledger) push(d *draft) {
	if l.n < maxDrafts {
		l.drafts[l.n] = *d
		l.n++
	}
}

// settle leaves one complete draft for each budget, once all pieces are in.
func (l *ledger) settle() {
	for i := l.n - 1; i >= 0; i-- {
		if l.drafts[i].complete(); !l.drafts[i].credible() {
			l.remove(i)
		}
	}
	l.merge()
	for i := l.n - 1; i >= 0; i-- {
		switch d := &l.drafts[i]; {
		case d.has&(anyCount|anyReset) == 0:
			l.remove(i) // a window that found no budget
		case d.refill > 0 && d.window > 0:
			// Limit is a burst size, and the window belongs to the refill rate.
			l.push(&draft{name: d.name, unit: d.unit, limit: d.refill, window: d.window, has: roleLimit})
			d.window = 0
		}
	}
}

func (l *ledger) remove(i int) {
	l.n = len(slices.Delete(l.drafts[:l.n], i, i+1))
}

// merge joins the drafts of different families that describe one budget.
func (l *ledger) merge() {
	for i := range l.n {
		for j := i + 1; j < l.n; j++ {
			if a, b := &l.drafts[i], &l.drafts[j]; a.repeats(b) || a.complements(b) {
				a.absorb(b)
				l.remove(j)
				j--
			}
		}
	}
}

func (l *ledger) anySpent() bool {
	for i := range l.n {
		if l.drafts[i].spent() {
			return true
		}
	}
	return false
}

func (l *ledger) budgets() []Budget {
	if l.n == 0 {
		return nil
	}
	budgets := make([]Budget, min(l.n, maxBudgets))
	for i := range budgets {
		budgets[i] = l.drafts[i].budget()
	}
	slices.SortStableFunc(budgets, func(a, b Budget) int {
		return cmp.Or(strings.Compare(a.Name, b.Name), strings.Compare(a.Unit, b.Unit), cmp.Compare(a.Window, b.Window))
	})
	return budgets
}
