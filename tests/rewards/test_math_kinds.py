"""The forms in which public sets write golds, and models write answers. Model-written and model-labelled."""

import pytest

from gfcr_jax import rewards

# Each line is an answer, a gold answer, and between them whether they are the same.
BOXED = r"""
\textbf{(418) } == 418
\textbf{(062)} == 062
\textbf{(062)}\  == 62
\mathbf{(418)} == 418
(\textbf{418}) == 418
\textbf{(418).} == 418
418 == \textbf{(418)}
\textbf{(1,024)} == 1024
\textbf{(417)} != 418
\textbf{(4)(18)} != 418
\textbf{(4, 18)} != 418
\textbf{(D)}\ 36 == 36
\text{(A) }14 == 14
\textbf{(B) 14} == 14
\mathrm{(E)}\ \frac{1}{2} == 0.5
\textbf{(C) } 2\sqrt{3} == \sqrt{12}
\textbf{(C) }-3 == -3
\textbf{(A)}\ 12\text{ cm} == 12
\textbf{(A)}\ 12\text{ V} == A
\textbf{(B)}\ (1,2) == (1,2)
\textbf{(B) } \text{east} == \text{East}
C. 12 == 12
36 \text{ (D)} == 36
36 \text{ (D)} == D
H. argon == H
\text{(J)} == J
\text{Option G} == G
\text{B. Vitamin C} == B
\text{C. A fall in price} == C
\text{D. Both A and B} == D
B (argon) == B
B == b
c == C
D == \textbf{(D)}\ 36
36 == \textbf{(D)}\ 36
(C) 36 != (D) 36
(D) 35 != (D) 36
\textbf{(D)}\ 35 != 36
\textbf{(D)}\ 36 != C
G. argon != H
(A) 14 (B) 15 != 14
(A) 14 (B) 15 != A
A. 14, B. 15 != A
\text{A. or B} != A
(A) 14, 15 != 14
(A)(B) != A
B, D == BD
A,C,D == ACD
DB == BD
BD == B, D
AC == ['A', 'C']
BD == ["B", "D"]
\text{B and D} == BD
\text{(B), (D)} == \text{BD}
B、D == BD
A, C, E == ACE
C, A, B == CAB
A, B, C != CAB
A, C != ACD
A, B, C, D != ACD
B, B, D != BD
B != BD
BD != B
16 == 16 (pencils)
16 \text{ pencils} == 16 (pencils)
16 (pencils) == 16 (pencils)
16 \text{ (pencils)} == 16
3.5 == 3.5 (hours)
\frac72 \text{ h} == 3.5 (hours)
\$14 == 14 (dollars)
14 == 14 ($)
1.5 == 1 1/2 (cups)
\frac{5}{12} == 5/12 (cup)
1200 == 1,200 (feet)
36 == 36 (cm2)
5 == 5 (m)
5 == 5 (°C)
9 == 9 (T-shirts)
20\% == 20 (%)
20 == 20 (percent)
6 == 6 (pieces of candy)
3 == 3 (third graders)
7 == 7 (packs of 10)
8 == 8 (boys and girls in the first class)
3 == 3 (dozen)
4 == 4 (sq. ft.)
3:30 == 3:30 (p.m.)
3 \text{ dozen} == 3 (dozen)
24, 12 == 24 (boys); 12 (girls)
24 != 24 (boys); 12 (girls)
15 != 16 (pencils)
10 != 7 (packs of 10)
3.5 \text{ minutes} != 3.5 (hours)
2 != 2 (x+1)
2 != 2(ab)
2 (x) != 2
5 (or more) != 5
\frac{d}{D} != \frac{D}{d}
D/d == \frac{D}{d}
0 != T-t
-t+T == T-t
v != \frac{2Mv}{M+m}
\frac{2vM}{m+M} == \frac{2Mv}{M+m}
r != R
h != H
2\pi r != 2\pi R
v_a != v_A
\omega^2 != \Omega^2
y = R - r != y = r - R
\frac12 != \frac{1}{2}g
2h != 2
|PQ|=13 == 13
\left|\overrightarrow{AB}\right| = 13 == 13
\overline{AB}=13 == 13
g'(2)=-6 == -6
f^{\prime}(-1)=2 == 2
P(X=2)=\frac14 == 0.25
P(A \mid B)=0.5 == \frac12
\sin\theta=\frac35 == 0.6
\frac{dy}{dx}=2x == 2x
\lim_{x\to 0} f(x)=1 == 1
[ABC]=6 == 6
a_{n+1}=2n == 2n
m+n=113 == 113
\sin 2\alpha=\frac45 == 0.8
\sigma^2=4 == 4
AB=CD=5 == 5
\text{Area}=21 == S_{\triangle DEF}=21
21 == S_{\triangle DEF}=21
S=21 == S_{\triangle DEF}=21
PQ=13 == |PQ|=13
y=2x == f(x)=2x
4:9 == A_1:A_2=4:9
9:4 != A_1:A_2=4:9
A_2:A_1=4:9 != A_1:A_2=4:9
f(1)=3 != f(2)=3
y=5 != x=5
|PQ|=12 != 13
|PQ|=12=13 != 13
x+1=5 != 5
x^2=4 != 4
5 != x+y=5
4x != y^2=4x
x=5,y=8 == (5,8)
y=8,x=5 == (5,8)
(y,x)=(8,5) == (5,8)
(x=5, y=8) == (5,8)
b=3 \text{ and } a=2 == (2,3)
m=2, b=3 == (2,3)
\begin{cases} x=5 \\ y=8 \end{cases} == (5,8)
P(5,8) == (5,8)
(0,2,7) == x=0,y=2,z=7
(x,y,z)=(0,2,7) == x=0,y=2,z=7
z=7,x=0,y=2 == x=0,y=2,z=7
(1,2) == y=2,x=1
3, 2 == x_1=2, x_2=3
y=5, x=8 != (5,8)
y=-1,x=4 != (-1,4)
(y,x)=(5,8) != (5,8)
x=5, x=8 != (5,8)
(2,0,7) != x=0,y=2,z=7
2, 1 != x=1, y=2
(0,2) != x=0,y=2,z=7
(3,9] == \{x|3<x\leq 9\}
9 \geqslant x > 3 == \{x|3<x\leq 9\}
\{t \in \mathbb{R} : 3<t\le 9\} == \{x|3<x\leq 9\}
\{x\mid 0\le x<4\} == [0,4)
\left\{x \,\middle|\, x>\frac12\right\} == (0.5,+\infty)
x>3 \text{ and } x\le 9 == (3,9]
(-\infty,0]\cup[7,\infty) == x\le 0 \text{ or } x\ge 7
x\ge 7 or x \le 0 == (-\infty,0]\cup[7,+\infty)
x\le 0, x\ge 7 == \{x|x\le 0 或 x\ge 7\}
(-\infty,0] \text{ or } [7,\infty) == (-\infty,0]\cup[7,\infty)
x\neq 2 == (-\infty,2)\cup(2,\infty)
\mathbb{R}\setminus\{2\} == \{x|x\ne 2\}
a>1 \text{ and } a\ne 2 == (1,2)\cup(2,\infty)
k=0 \text{ or } k>\sqrt{8} == \{0\}\cup(2\sqrt2,\infty)
\mathbb{R} == (-\infty,\infty)
\{x|x<-1\}\cup\{x|x>2\} == (-\infty,-1)\cup(2,\infty)
a<x<b == (a,b)
b>a == a<b
a>0, b>0 == a>0 \text{ and } b>0
a>0 \text{ or } b>0 != a>0 \text{ and } b>0
[3,9] != \{x|3<x\leq 9\}
\{x\in\mathbb{Z}\mid 3<x\le 9\} != (3,9]
x>3 \text{ or } x\le 9 != (3,9]
x\le 0 \text{ and } x\ge 7 != x\le 0 \text{ or } x\ge 7
(-\infty,0)\cup[7,\infty) != x\le 0 \text{ or } x\ge 7
x\le 0 != x\le 0 \text{ or } x\ge 7
y>2 != x>2
6, 2 == 2\text{或}6
x=2或x=6 == 2, 6
2 != 2\text{或}6
2或6 != 2
56个 == 56
56 == 56\text{元}
5\text{ cm} == 5厘米
2\sqrt{3}\text{米} == \sqrt{12}
3万 == 30000
\text{甲} == 甲
乙 != 甲
3万 != 3
5米 != 5千米
5平方米 != 5米
56以上 != 56
0.25\% == 0.25\%
0.25\% == \frac{1}{400}
0.25\% != 25\%
{\bf (418)} == 418
\textbf{\text{(418)}} == 418
(\text{D})\ 36 == 36
B选项 == B
\text{B or D} != BD
B或D != B, D
①, ③ == ①③
①② != ①③
(r, 2) != (R, 2)
MaL != maL
Lam == maL
\gamma != \Gamma
\sin^2\theta=\frac14 == 0.25
\tan\frac{A}{2}=3 == 3
4 \text{ candies} == 4 (candy)
4 \text{ cookie} == 4 (cookies)
"""

NEXT = "\n\nQuestion: What is 4 + 4?\nAnswer: \\boxed{8}"
WHOLE = [
    ("所以答案是 56。", "56", 1),
    ("答案\uff1a23", "23", 1),
    ("**最终答案**\uff1a$\\frac{1}{2}$", "0.5", 1),
    ("故答案为\uff1a56个。下面验算 3 次。", "56", 1),
    ("答案是56\uff0c因为7乘8是56。", "56", 1),
    ("答\uff1a小明还有56个苹果。", "56", 1),
    ("故选\uff1aB。", "B", 1),
    ("答案\uff1a57", "56", 0),
    ("答案不是 56。", "56", 0),
    ("如果答案是 56。", "56", 0),
    ("答案是55或56。", "56", 0),
    ("答案是56还是57", "56", 0),
    ("答案是56。或者57。", "56", 0),
    ("答\uff1a至少有56个。", "56", 0),
    ("小明有56个", "56", 0),
    ("\\boxed{4}或5", "4", 0),
    ("\\boxed{4}或\\boxed{5}", "5", 0),
    ("The answer is (D) 36.", "36", 1),
    ("The answer is B and D.", "BD", 1),
    ("The answer is (H).", "H", 1),
    ("The answer is x < 0 or x > 7.", "(-\\infty,0)\\cup(7,\\infty)", 1),
    ("The answer is 0.25\\%.", "0.25", 0),
    ("The answer is 0.25\\%.", "0.0025", 1),
    (f"\\boxed{{15}}.{NEXT}", "15", 1),
    (f"\\boxed{{15}}.{NEXT}", "8", 0),
    (f" 15{NEXT}", "15", 1),
    (f"The answer is yes.{NEXT}", "yes", 1),
    (f"Question: What is 7 + 8?\nAnswer: 15{NEXT}", "15", 1),
    (f"Let me restate it.{NEXT}", "8", 1),
    ("#### 15\n\nQ: And 4 + 4?\nA: It is 8.\n#### 8", "15", 1),
    ("\\boxed{15}\n\n**Problem 2:** Add 4 and 4. \\boxed{8}", "15", 1),
    ("\\boxed{15}\n\n### Problem\nAdd 4 and 4. \\boxed{8}", "15", 1),
    ("\\boxed{15}\n[Question]Add 4 and 4. \\boxed{8}", "15", 1),
    ("\\boxed{15}\n问题\uff1a4加4\n答案\uff1a8", "15", 1),
    ("$\\boxed{15}$.Human: Add 4 and 4.\nAssistant: \\boxed{8}", "15", 1),
    ("\\boxed{15}<|endoftext|>Add 4 and 4. \\boxed{8}", "15", 1),
    ("I cannot say.\nUser: And 3 times 3?\nAssistant: \\boxed{9}", "9", 0),
    ("Hm.</think>\\boxed{15}\nUser: 3 times 3?\nAssistant: <think>Hm.</think>\\boxed{9}", "15", 1),
    ("\\boxed{15}\nUser: 3 times 3?\nAssistant: <think>Hm.</think>\\boxed{9}", "15", 1),
    ("<think>\\boxed{3}\nQuestion: is that so? No.</think>\\boxed{4}", "4", 1),
    ("\\boxed{3}\nQuestion: is that so? No.</think>\\boxed{4}", "4", 1),
    ("\\boxed{3}. But read the question: it asks for one more. So \\boxed{4}.", "4", 1),
    ("\\boxed{4} or 5 apples", "4", 0),
    ("\\boxed{4} apples or 5 apples in total.", "4", 0),
    ("\\boxed{4} or five apples", "4", 0),
    ("\\boxed{4}, but it could also be 5.", "4", 0),
    ("\\boxed{4} or 5, depending on the count.", "4", 0),
    ("\\boxed{4} or 5 of them", "4", 0),
    ("\\boxed{4} or 5 or 6", "4", 0),
    ("\\boxed{60} or 65 miles per hour", "60", 0),
    ("Answer: 12 days, or 13 days.", "12", 0),
    ("The answer is 120 minutes, or 2 hours.", "120", 1),
    ("\\boxed{20} dollars, or 5 dollars per person.", "20", 1),
    ("So \\boxed{12} or 13 days.", "12", 0),
    ("$\\boxed{12\\text{ cm}}$ or $13\\text{ cm}$", "12", 0),
    ("\\boxed{\\$4} or \\$5", "4", 0),
    ("\\boxed{20\\%} or 25\\%", "20", 0),
    ("\\boxed{120} minutes, or 3 hours.", "120", 0),
    ("\\boxed{B} or C.", "B", 0),
    ("\\boxed{120} minutes, or 2 hours.", "120", 1),
    ("\\boxed{100} minutes (or 1.67 hours).", "100", 1),
    ("\\boxed{90} minutes, or 1 hour and 30 minutes.", "90", 1),
    ("\\boxed{2} hours, or 120 minutes.", "2", 1),
    ("\\boxed{150} cents, or $1.50.", "150", 1),
    ("\\boxed{24} eggs, or 2 dozen.", "24", 1),
    ("\\boxed{48} cookies, or 4 boxes.", "48", 1),
    ("\\boxed{12}, or 4 each.", "12", 1),
    ("\\boxed{0.25}, or 25\\%.", "0.25", 1),
    ("\\boxed{25\\%}, or 1/4.", "0.25", 1),
    ("\\boxed{4}. Alternatively, one can count them.", "4", 1),
    ("\\boxed{4}.\n\nAlternatively, 2 pairs make the same total.", "4", 1),
    ("\\boxed{4} students have 2 or 3 pets.", "4", 1),
    ("\\boxed{12}, 13 or 14.", "12", 0),
    ("\\boxed{12} or fifteen", "12", 0),
    ("\\boxed{12} and/or 13", "12", 0),
    ("\\boxed{0.5}, or one-half.", "0.5", 1),
    ("\\boxed{B} or \\boxed{D}", "BD", 0),
    ("\\boxed{B} and \\boxed{D}", "BD", 1),
    ("The correct answers are B and D.", "BD", 1),
    ("正确的选项是C。", "C", 1),
    ("故填\uff1a56。", "56", 1),
    ("\\boxed{15}</s>Add 4 and 4. \\boxed{8}", "15", 1),
    ("\\boxed{15}<end_of_turn>Add 4 and 4. \\boxed{8}", "15", 1),
    ("\\[\\boxed{15}\\]Human: Add 4 and 4. \\boxed{8}", "15", 1),
    ("\\boxed{15}\n\nExample 2: Add 4 and 4. \\boxed{8}", "15", 1),
    ("\\boxed{15}\n\nFollow-up question: Add 4 and 4. \\boxed{8}", "15", 1),
]


def score(completion, gold, prompt=None):
    return rewards.math(timeout=60)([prompt], [completion], answer=[gold])[0]


@pytest.mark.parametrize("line", BOXED.strip().splitlines())
def test_boxed_answer(line):
    same = " == " in line
    answer, gold = line.split(" == " if same else " != ")
    assert score(f"So it is $\\boxed{{{answer}}}$.", gold) == same


@pytest.mark.parametrize(("completion", "gold", "expected"), WHOLE)
def test_whole_completion(completion, gold, expected):
    assert score(completion, gold) == expected


@pytest.mark.parametrize(
    ("prompt", "is_open"),
    [
        ("User: 6 times 9?\nAssistant: <think>\n", True),
        ("<|im_start|>assistant\n<think>\nOkay, so", True),
        ("<\uff5cAssistant\uff5c><think>", True),
        ("6 times 9? <think>", True),
        ("Reason in <think> </think> tags.\n6 times 9?\n<think>", True),
        ([{"role": "user", "content": "6 times 9?"}, {"role": "assistant", "content": "<think>So"}], True),
        ("Assistant: <think>\n\n</think>\n\n", False),
        ("Reason in <think> tags. 6 times 9?", False),
        ([{"role": "user", "content": "6 times 9?\n<think>"}], False),
    ],
)
def test_a_guess_in_reasoning_that_the_prompt_opened_is_no_answer(prompt, is_open):
    cut_off = "Perhaps \\boxed{54}. I doubt that, so let me start again from"
    assert score(cut_off, "54", prompt) == (not is_open)
    assert rewards.answer_marked(prompts=[prompt], completions=[cut_off]) == [not is_open]
    assert score("Six nines.</think>\\boxed{54}", "54", prompt) == 1


@pytest.mark.parametrize("gold", [None, "", float("nan"), []])
def test_a_row_of_another_task_is_unscored_whatever_the_completion(gold):
    assert score("\\boxed{1}", gold) is None
    assert score("Hmm", gold, "<think>") is None
