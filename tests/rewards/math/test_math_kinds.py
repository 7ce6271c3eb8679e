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
\text{\textbf{(D)} 36} == 36
x=3 \text{ or } x=-1 == x_1=-1,x_2=3
x_{1}=3, x_{2}=-1 == x=-1 \text{ or } x=3
x=3 \text{ or } x=1 != x_1=-1,x_2=3
\text{all real numbers} == (-\infty,\infty)
\text{all real numbers} != (0,\infty)
-4^\circ C == -4 (degrees Celsius)
-4^\circ F != -4 (degrees Celsius)
3:30 \text{ PM} == 3:30 p.m.
3:30 == \text{3:30 p.m.}
3:30 \text{ PM} == 3:30 (p.m.)
3:30 \text{ AM} != 3:30 p.m.
"""


def score(completion, gold):
    return rewards.math(timeout=60)([None], [completion], answer=[gold])[0]


@pytest.mark.parametrize("line", BOXED.strip().splitlines())
def test_boxed_answer(line):
    same = " == " in line
    answer, gold = line.split(" == " if same else " != ")
    assert score(f"So it is $\\boxed{{{answer}}}$.", gold) == same
